"""Builds the segments that run on the CPU: on our kernels, or on OpenVINO's ops if they don't cover it."""

from ovserve.engine.cpu_segment import CpuSegment
from ovserve.engine.paged_cache import Target
from ovserve.engine.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.runner import Segment
from ovserve.engine.speculation.mtp import MtpHead
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.kernels.isa import best_isa
from ovserve.graphs.stages import Stage


class Host:
    def __init__(self, stored: StoredModel, threads: int, *, exact: bool) -> None:
        self._stored, self._target = stored, Target("CPU", exact, threads=threads)
        isa = best_isa()
        self._workspace = isa and Workspace(isa, threads, exact=exact)

    def mtp_head(self, capacity: Capacity) -> MtpHead | None:
        return MtpHead(self._stored, capacity, self._workspace) if self._workspace else None

    def segment(self, stages: list[Stage], capacity: Capacity) -> Segment:
        if self._workspace:
            return CpuSegment(self._stored, stages, capacity, self._workspace)
        model = self._stored.architecture
        compiled = [CompiledStage(self._stored, stage, self._target, PagedForm(model)) for stage in stages]
        return PagedSegment(model, compiled, capacity)
