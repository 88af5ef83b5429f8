"""Loads a model by its plan, one stage at a time, and plans again when the GPU lets a stage down."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from ovserve.engine.paged_cache import Target
from ovserve.engine.paged_segment import CompiledStage, CompileError, PagedSegment
from ovserve.engine.runner import Runner, Segment
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.errors import format_size, reason_for
from ovserve.graphs.runtime import ov
from ovserve.graphs.stages import Stage
from ovserve.placement import checks, gpus, machine
from ovserve.placement.host import Host
from ovserve.placement.plan import Plan, StagePlan
from ovserve.placement.planner import Planner

logger = logging.getLogger(__name__)

# How far a canary may pass its planned memory.
_MEMORY_FACTOR, _MEMORY_SLACK = 1.25, 64 << 20


@dataclass
class Loader:
    stored: StoredModel
    planner: Planner
    recheck: bool = False  # compare with the CPU even if an earlier load has
    findings: dict[str, float] = field(default_factory=dict)  # the disagreement in each comparison made
    _compiled: dict[tuple[str, str | None], CompiledStage] = field(default_factory=dict)

    def load(self) -> tuple[Runner, Plan]:
        plan, proven = self.planner.plan(), set[str]()
        while untried := next((s for s in plan.stages if s.device == "GPU" and s.kind not in proven), None):
            if failure := self._try_canary(untried, plan):
                plan = self._ban([untried.kind], failure)
            proven.add(untried.kind)
        try:
            runner = self._build(plan)
            failure = self._compare_whole(runner, plan)
        except CompileError as error:
            if not plan.uses_gpu:
                raise
            failure = f"the GPU failed while loading ({error.reason})"
        if failure:
            runner = None  # type: ignore[assignment]  # its memory is needed for the next
            plan = self._ban([stage.kind for stage in plan.stages], failure)
            runner = self._build(plan)
        for reason, names in plan.reasons().items():
            logger.warning("%d of %d stages run on the CPU: %s.", len(names), len(plan.stages), reason)
        return runner, plan

    def _ban(self, kinds: list[str], reason: str) -> Plan:
        self.planner.banned = dict.fromkeys(kinds, reason) | dict(self.planner.banned)
        plan = self.planner.plan()
        wanted = {(stage.name, stage.experts) for stage in plan.stages if stage.device == "GPU"}
        self._compiled = {key: stage for key, stage in self._compiled.items() if key in wanted}
        return plan

    def _try_canary(self, planned: StagePlan, plan: Plan) -> str | None:
        """Why stages of this kind can't be trusted to the GPU."""
        gpu, stage, tokens = self.planner.gpu, self._stages[planned.name], self._passage
        assert gpu
        # The head never scores more tokens at once than there are sequences.
        step = plan.capacity.step_tokens if stage.layers else plan.capacity.sequences
        before, expected = gpus.used_memory(gpu), planned.weights + planned.scratch

        def excess() -> str | None:
            used = gpus.used_memory(gpu) - before
            verdict = f"its first {planned.kind} stage took {format_size(used)}, not {format_size(expected)}"
            return verdict if used > expected * _MEMORY_FACTOR + _MEMORY_SLACK else None

        try:
            compiled = self._compile(planned)
            if verdict := excess():
                return verdict
            segment = PagedSegment(self.stored.architecture, [compiled], checks.passage_capacity(tokens, step))
            found = checks.run_passage(segment.forward, tokens, self._embedded, step)
        except RuntimeError as error:
            return f"its first {planned.kind} stage failed to run ({reason_for(error)})"
        except CompileError as error:
            return f"its first {planned.kind} stage failed to compile ({error.reason})"
        if verdict := excess():
            return verdict
        # A layer changes the residual stream little, so the change is what is compared.
        base = self._embedded if stage.layers else 0
        error_size = checks.disagreement(found - base, self._on_cpu(stage, self._embedded) - base)
        self.findings[planned.kind] = error_size
        return f"its first {planned.kind} stage disagrees with the CPU" if error_size > checks.TOLERANCE else None

    def _compare_whole(self, runner: Runner, plan: Plan) -> str | None:
        """float16 can overflow deep in a model, where no canary looks."""
        if not plan.uses_gpu or (self._verdict(plan).exists() and not self.recheck):
            return None
        tokens = self._passage[: plan.context_length]
        expected = hidden = self._embedded[: len(tokens)]
        try:
            found = checks.run_passage(runner.forward, tokens, hidden, plan.capacity.sequences)
        except RuntimeError as error:
            return f"the GPU failed on a short passage ({reason_for(error)})"
        for stage in self._stages.values():
            expected = self._on_cpu(stage, expected)
        self.findings["whole model"] = error_size = checks.disagreement(found, expected)
        if error_size > checks.TOLERANCE:
            return "the GPU disagrees with the CPU on a short passage"
        with suppress(OSError):  # then the next load compares again
            self._verdict(plan).parent.mkdir(parents=True, exist_ok=True)
            self._verdict(plan).touch()
        return None

    def _build(self, plan: Plan) -> Runner:
        host, segments = self._host(), list[Segment]()
        for device, planned in groupby(plan.stages, lambda stage: stage.device):
            if device == "GPU":
                segments.append(
                    PagedSegment(self.stored.architecture, list(map(self._compile, planned)), plan.capacity)
                )
            else:
                segments.append(host.segment([self._stages[stage.name] for stage in planned], plan.capacity))
        return Runner(segments, host.mtp_head(plan.capacity) if plan.mtp else None)

    def _compile(self, planned: StagePlan) -> CompiledStage:
        assert self.planner.gpu
        if (key := (planned.name, planned.experts)) not in self._compiled:
            target = Target(self.planner.gpu.device, self.planner.settings.exact, cache=_cache_folder() / "stages")
            self._compiled[key] = CompiledStage(
                self.stored, self._stages[planned.name], target, gather_experts=planned.experts == "gather"
            )
        return self._compiled[key]

    def _on_cpu(self, stage: Stage, hidden: np.ndarray) -> np.ndarray:
        tokens = self._passage[: len(hidden)]
        segment = self._host().segment([stage], checks.passage_capacity(tokens, len(tokens)))
        outputs = checks.run_passage(segment.forward, tokens, hidden, len(tokens))
        self.stored.weights(stage.name).release()
        return outputs

    def _host(self) -> Host:
        settings = self.planner.settings
        return Host(self.stored, settings.threads or machine.available_cores(), exact=settings.exact)

    def _verdict(self, plan: Plan) -> Path:
        placed = [(stage.name, stage.device, stage.experts) for stage in plan.stages]
        identity = self.stored.manifest.files, plan.gpu, placed, self.planner.settings.exact, ov.get_version()
        return _cache_folder() / "checked" / hashlib.sha256(repr(identity).encode()).hexdigest()

    @cached_property
    def _stages(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.stored.stages}

    @cached_property
    def _passage(self) -> list[int]:
        return checks.passage_tokens(self.stored.folder, self.stored.manifest.vocabulary)

    @cached_property
    def _embedded(self) -> np.ndarray:
        return self.stored.table("embeddings").decompress(np.array(self._passage))


def _cache_folder() -> Path:
    return user_cache_path("ovserve") / "gpu"
