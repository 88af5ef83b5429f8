"""Builds the segments that a plan asks for, one stage at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

from ovserve.common.config import EngineConfig
from ovserve.engine.paged_cache import Target
from ovserve.engine.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.runner import Runner, Segment
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.stages import Stage
from ovserve.placement.gpus import Gpu
from ovserve.placement.host import Host
from ovserve.placement.plan import Plan, StagePlan
from ovserve.system import machine


@dataclass
class Builder:
    stored: StoredModel
    settings: EngineConfig
    gpu: Gpu | None = None
    cache: Path | None = None  # keeps compiled stages
    _compiled: dict[str, CompiledStage] = field(default_factory=dict)

    def runner(self, plan: Plan) -> Runner:
        runs = groupby(plan.stages, lambda stage: stage.device)
        segments = [self.segment(list(planned), plan.capacity) for _, planned in runs]
        return Runner(segments, self._host.mtp_head(plan.capacity) if plan.mtp else None)

    def segment(self, planned: list[StagePlan], capacity: Capacity) -> Segment:
        """The stages must be on one device."""
        if planned[0].device == "GPU":
            return PagedSegment(self.stored.architecture, list(map(self.compile, planned)), capacity)
        return self._host.segment([self.stages[stage.name] for stage in planned], capacity)

    def compile(self, planned: StagePlan) -> CompiledStage:
        assert self.gpu
        if planned.name not in self._compiled:
            target = Target(self.gpu.device, self.settings.exact, cache=self.cache, hw_matmul=self.gpu.hw_matmul)
            form = PagedForm(self.stored.architecture, gather_experts=planned.experts == "gather")
            self._compiled[planned.name] = CompiledStage(self.stored, self.stages[planned.name], target, form)
        return self._compiled[planned.name]

    def discard(self, planned: StagePlan) -> None:
        self._compiled.pop(planned.name, None)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.stored.stages}

    @cached_property
    def _host(self) -> Host:
        return Host(self.stored, self.settings.threads or machine.available_cores(), exact=self.settings.exact)
