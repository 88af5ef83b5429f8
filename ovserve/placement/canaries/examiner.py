"""Runs trials on the GPU."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib.resources import files

import numpy as np

from ovserve.chat.tokenizer import Tokenizer
from ovserve.engine.paged_segment import CompileError
from ovserve.engine.runner import Runner, Segment
from ovserve.graphs.errors import format_size, reason_for
from ovserve.placement import gpus
from ovserve.placement.builder import Builder
from ovserve.placement.canaries.reference import TOLERANCE, Reference, relative_error
from ovserve.placement.canaries.script import Script, full_script, short_script
from ovserve.placement.canaries.trials import Finding, Trial
from ovserve.placement.plan import Plan, StagePlan

# How far a canary may pass its planned memory.
_MEMORY_FACTOR, _MEMORY_SLACK = 1.25, 64 << 20
_QUIET_SECONDS, _QUIET_WORK_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 0.01, 300
# Another program may have been using the GPU.
_SHORT_OF_MEMORY = re.compile(r"OUT_OF_\w+|alloc", re.IGNORECASE)


class Examiner:
    def __init__(
        self, builder: Builder, plan: Plan, guard: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """`guard` is entered for each run of a script on the GPU."""
        self._builder, self._stored, self._plan, self._guard = builder, builder.stored, plan, guard

    def examine(self, trials: list[Trial]) -> Iterator[Finding]:
        """It stops at the first failure, which changes the plan."""
        for trial in trials:
            try:
                finding = self._try_canary(trial, trial.stage) if trial.stage else self._try_whole()
            except (CompileError, RuntimeError) as error:
                compiling = isinstance(error, CompileError)
                reason = error.reason if isinstance(error, CompileError) else reason_for(error)
                failure = f"{trial.subject} failed to {'compile' if compiling else 'run'} ({reason})"
                finding = Finding(None, failure, compiling, lasting=not _SHORT_OF_MEMORY.search(reason))
            yield finding
            if finding.failure:
                break

    def _try_canary(self, trial: Trial, planned: StagePlan) -> Finding:
        recurrent = self._plan.capacity.row_bytes > 0
        script = full_script(self._text, self._plan.capacity.step_tokens, recurrent=recurrent)
        inputs = self._embedded(script)
        reference = Reference(self._stored, self._builder.stages[planned.name], script, inputs)
        before, planned_bytes = self._used_memory(), planned.weights + planned.scratch
        self._builder.compile(planned)
        # Steps on weights that have been expanded could exhaust the machine.
        if excess := self._excess(trial, before, planned_bytes):
            return excess
        compiled = self._used_memory()
        segment = self._builder.segment([planned], script.capacity)
        caches = self._used_memory() - compiled
        error = reference.error(self._run(script, segment, inputs))
        if error <= TOLERANCE:
            wait_for_kernels()
            error = max(error, reference.error(self._run(script, segment, inputs)))
        return self._excess(trial, before + caches, planned_bytes) or _judged(error, trial.subject)

    def _try_whole(self) -> Finding:
        """float16 can overflow deep in a model, where no canary looks.

        Each stage is judged on what the one before gave it, so that errors don't add up. Then the chain, with its
        caches at their full size, must give what its stages gave one by one.
        """
        script, runner = short_script(self._text, self._plan.capacity), self._builder.runner(self._plan)
        hidden = embedded = self._embedded(script)
        self._run(script, runner, embedded)
        wait_for_kernels()
        worst = 0.0
        for planned in self._plan.stages:
            inputs, hidden = hidden, self._run(script, self._builder.segment([planned], script.capacity), hidden)
            if planned.device == "GPU":
                error = Reference(self._stored, self._builder.stages[planned.name], script, inputs).error(hidden)
                if (worst := max(worst, error)) > TOLERANCE:
                    return _judged(worst, f"its stage {planned.name}")
        return _judged(max(worst, relative_error(self._run(script, runner, embedded), hidden)), "the whole model")

    def _run(self, script: Script, model: Segment | Runner, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._guard():
            return script.run(model, inputs)

    def _excess(self, trial: Trial, before: int, planned: int) -> Finding | None:
        if (used := self._used_memory() - before) <= planned * _MEMORY_FACTOR + _MEMORY_SLACK:
            return None
        return Finding(None, f"{trial.subject} took {format_size(used)}, not {format_size(planned)}", contained=True)

    def _used_memory(self) -> int:
        assert self._builder.gpu
        return gpus.used_memory(self._builder.gpu)

    def _embedded(self, script: Script) -> list[np.ndarray]:
        return [self._stored.table("embeddings").decompress(step.batch.tokens) for step in script.steps]

    @cached_property
    def _text(self) -> list[int]:
        vocabulary = self._stored.manifest.vocabulary
        text = "".join((files("ovserve.configs.texts") / name).read_text("utf-8") for name in ("prose.txt", "code.txt"))
        return vocabulary.prompt_prefix + Tokenizer(self._stored.folder, vocabulary).encode(text)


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


def _judged(error: float, subject: str) -> Finding:
    if error == np.inf:
        return Finding(None, f"{subject} gives values that aren't finite")
    return Finding(error, f"{subject} disagrees with the CPU" if error > TOLERANCE else None)
