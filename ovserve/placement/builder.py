"""Builds the segments that a plan asks for, one stage at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

from ovserve.engine.execution.cpu_segment import CpuSegment
from ovserve.engine.execution.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.execution.segment import Segment
from ovserve.engine.runner import Runner
from ovserve.engine.speculation.mtp import MtpHead
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.stages import Stage
from ovserve.placement.devices.cpu import CpuDevice
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.plan import Plan, StagePlan


@dataclass
class Builder:
    stored: StoredModel
    host: CpuDevice
    accelerator: GpuDevice | None = None
    cache: Path | None = None  # keeps the accelerator's compiled stages
    _compiled: dict[str, CompiledStage] = field(default_factory=dict)

    def runner(self, plan: Plan) -> Runner:
        runs = groupby(plan.stages, lambda stage: stage.offloaded)
        segments = [self.segment(list(planned), plan.capacity) for _, planned in runs]
        if plan.mtp and isinstance(last := segments[-1], CpuSegment) and self._workspace:
            return Runner(segments, MtpHead(self.stored, plan.capacity, self._workspace, last))
        return Runner(segments)

    def segment(self, planned: list[StagePlan], capacity: Capacity) -> Segment:
        """The stages must be on one device."""
        model, stages = self.stored.architecture, [self.stages[stage.name] for stage in planned]
        if planned[0].offloaded:
            return PagedSegment(model, list(map(self.compile, planned)), capacity)
        if self._workspace:
            return CpuSegment(self.stored, stages, capacity, self._workspace)
        compiled = [CompiledStage(self.stored, stage, self.host.target(), PagedForm(model)) for stage in stages]
        return PagedSegment(model, compiled, capacity)

    def compile(self, planned: StagePlan) -> CompiledStage:
        assert self.accelerator
        if planned.name not in self._compiled:
            stage, target = self.stages[planned.name], self.accelerator.target(self.cache)
            form = PagedForm(self.stored.architecture, gather_experts=planned.experts == "gather")
            self._compiled[planned.name] = CompiledStage(self.stored, stage, target, form)
        return self._compiled[planned.name]

    def discard(self, planned: StagePlan) -> None:
        self._compiled.pop(planned.name, None)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.stored.stages}

    @cached_property
    def _workspace(self) -> Workspace | None:
        return self.host.workspace()
