"""Runs trials on the GPU."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from importlib.resources import files

import numpy as np

from ovserve.common.manifest import TOKENIZER
from ovserve.engine.execution.paged_segment import CompileError
from ovserve.errors import format_size, reason_for
from ovserve.graphs.runtime import text_core
from ovserve.placement import gpus
from ovserve.placement.builder import Builder
from ovserve.placement.canaries.reference import TOLERANCE, Reference, relative_errors
from ovserve.placement.canaries.script import Guard, Script, full_script, narrowed, short_script
from ovserve.placement.canaries.trials import Finding, Trial, is_short_of_memory
from ovserve.placement.plan import Plan, StagePlan

# How far a canary may pass its planned memory.
_MEMORY_FACTOR, _MEMORY_SLACK = 1.25, 64 << 20
_QUIET_SECONDS, _QUIET_WORK_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 0.01, 300


# By subject, the error of each token.
Errors = dict[str, np.ndarray]


class _TooLargeError(Exception):
    pass


class Examiner:
    def __init__(self, builder: Builder, plan: Plan, guard: Guard = nullcontext) -> None:
        self._builder, self._stored, self._plan, self._guard = builder, builder.stored, plan, guard

    def examine(self, trials: list[Trial]) -> Iterator[Finding]:
        """It stops at the first failure, which changes the plan."""
        for trial in trials:
            try:
                finding = self._judge(partial(self._try_canary, trial) if trial.stage else self._try_whole)
            except _TooLargeError as error:
                finding = Finding(None, f"{trial.subject} took {error}", contained=True)
            except CompileError as error:
                finding = _failed(f"{trial.subject} failed to compile", error.reason, contained=True)
            except RuntimeError as error:
                finding = _failed(f"{trial.subject} failed to run", reason_for(error), contained=False)
            yield finding
            if finding.failure:
                break

    def _judge(self, attempt: Callable[[list[int]], Errors]) -> Finding:
        """In a real model the odd token is on the verge of becoming an attention sink, and any rounding moves it far.

        That goes with the text, while a fault goes with a token's place in its step. So if only a few tokens are
        wrong, the same steps are taken with other text, and each place must be right once.
        """
        errors = attempt(self._texts[0])
        if all(map(_few_are_wrong, errors.values())) and max(map(np.max, errors.values())) > TOLERANCE:
            again = attempt(self._texts[1])
            errors = {name: np.minimum(e, errors[name]) if _few_are_wrong(e) else e for name, e in again.items()}
        for subject, found in errors.items():
            if np.isinf(found).any():
                return Finding(None, f"{subject} gives values that aren't finite")
            if found.max() > TOLERANCE:
                return Finding(float(found.max()), f"{subject} disagrees with the CPU")
        return Finding(float(max(map(np.max, errors.values()))))

    def _try_canary(self, trial: Trial, text: list[int]) -> Errors:
        planned, builder = trial.stage, self._canary_builder
        assert planned
        script = full_script(text, self._plan.capacity.step_tokens, builder.stored.architecture)
        inputs = self._embedded(script)
        reference = Reference(builder.stored, builder.stages[planned.name], script, inputs)
        builder.discard(planned)  # so that it starts with the kernels for any shape
        before = self._used_memory()
        builder.compile(planned)
        self._check_memory(planned, before)  # steps on weights that have been expanded could exhaust the machine
        compiled = self._used_memory()
        segment = builder.segment([planned], script.capacity)
        caches = self._used_memory() - compiled
        errors = reference.errors(script.run(segment, inputs, self._guard))
        if _few_are_wrong(errors):
            wait_for_kernels()
            errors = np.maximum(errors, reference.errors(script.run(segment, inputs, self._guard)))
        self._check_memory(planned, before + caches)
        if builder is not self._builder:
            builder.discard(planned)
        return {trial.subject: errors}

    def _try_whole(self, text: list[int]) -> Errors:
        """float16 can overflow deep in a model, where no canary looks.

        Each stage is judged on what the one before gave it, so that errors don't add up. Then the chain, with its
        caches at their full size, must give what its stages gave one by one.
        """
        script, runner = short_script(text, self._plan.capacity), self._builder.runner(self._plan)
        hidden = embedded = self._embedded(script)
        script.run(runner, embedded, self._guard)
        wait_for_kernels()
        errors: Errors = {}
        for planned in self._plan.stages:
            inputs, hidden = hidden, script.run(self._builder.segment([planned], script.capacity), hidden, self._guard)
            if planned.offloaded:
                reference = Reference(self._stored, self._builder.stages[planned.name], script, inputs)
                errors[f"its stage {planned.name}"] = reference.errors(hidden)
        return errors | {"the whole model": relative_errors(script.run(runner, embedded, self._guard), hidden)}

    def _check_memory(self, planned: StagePlan, before: int) -> None:
        used, expected = self._used_memory() - before, planned.weights + planned.scratch
        if used > expected * _MEMORY_FACTOR + _MEMORY_SLACK:
            raise _TooLargeError(f"{format_size(used)}, not {format_size(expected)}")

    def _used_memory(self) -> int:
        assert self._builder.accelerator
        return gpus.used_memory(self._builder.accelerator.hardware)

    def _embedded(self, script: Script) -> list[np.ndarray]:
        return [self._stored.table("embeddings").decompress(step.batch.tokens) for step in script.steps]

    @cached_property
    def _canary_builder(self) -> Builder:
        """Unless a window must be narrowed, what a canary compiles serves the whole model too."""
        stored = copy.copy(self._stored)
        stored.architecture = narrowed(stored.architecture)
        if stored.architecture == self._stored.architecture:
            return self._builder
        return Builder(stored, self._builder.host, self._builder.accelerator)

    @cached_property
    def _texts(self) -> list[list[int]]:
        vocabulary, folder = self._stored.manifest.vocabulary, files("ovserve.configs.texts")
        tokenizer = text_core().compile_model(self._stored.folder / TOKENIZER, "CPU", {"ENABLE_MMAP": False})
        texts = [(folder / name).read_text("utf-8") for name in ("prose.txt", "calibration.txt")]
        return [vocabulary.prompt_prefix + tokenizer(np.array([text]))["input_ids"][0].tolist() for text in texts]


def wait_for_kernels() -> None:
    """The plugin compiles kernels for each shape that it has met, and takes them up when they are ready.

    It doesn't say when that is, but it compiles in this process, which is otherwise idle now.
    """
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        worked = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - worked < _QUIET_WORK_SECONDS:
            break


def _few_are_wrong(errors: np.ndarray) -> bool:
    return bool(np.isfinite(errors).all() and (errors > TOLERANCE).sum() <= max(2, len(errors) // 100))


def _failed(what: str, reason: str, *, contained: bool) -> Finding:
    return Finding(None, f"{what} ({reason})", contained, lasting=not is_short_of_memory(reason))
