"""Runs stages on our CPU kernels, as one program."""

import numpy as np

from ovserve.engine.runner import rearrange_arrays
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Batch, Capacity
from ovserve.graphs.forms.cpu import CpuForm
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.stages import Stage


class CpuSegment:
    def __init__(self, stored: StoredModel, stages: list[Stage], capacity: Capacity, workspace: Workspace) -> None:
        self._form = form = CpuForm(stored.architecture, capacity, workspace)
        for stage in stages:
            weights, hidden = stored.weights(stage.name), form.hidden if stage.layers else form.pick(form.hidden)
            self._outputs = stage.build(stored.architecture, weights, form, hidden).values()
            weights.release()
        form.end_block()

    @property
    def residual(self) -> np.ndarray:
        return self._form.hidden.values

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        self._form.feed(batch, hidden)
        self._form.program.run()
        return tuple(output.values for output in self._outputs)

    def rearrange(self, copies: list[tuple[int, int]], blocks: list[int], rows: list[int]) -> None:
        rearrange_arrays(self._form.block_caches, self._form.row_caches, copies, blocks, rows)
