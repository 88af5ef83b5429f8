"""Runs stages on our CPU kernels, as one program."""

from operator import methodcaller

import numpy as np

from ovserve.engine.execution.cache_tensors import CacheTensor, CacheTensors, Part
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import Batch, Capacity
from ovserve.graphs.forms.cpu import CpuForm
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.stages import Stage

_AXES: dict[Part, tuple[int, ...]] = {
    "keys": (0, 3, 1, 2),
    "values": (0, 2, 1, 3),
    "convolution": (0, 1, 2),
    "recurrence": (0, 1, 3, 2, 4),
}


class CpuSegment:
    def __init__(self, stored: StoredModel, stages: list[Stage], capacity: Capacity, workspace: Workspace) -> None:
        self._form = form = CpuForm(stored.architecture, capacity, workspace)
        for stage in stages:
            weights, hidden = stored.weights(stage.name), form.hidden if stage.layers else form.pick(form.hidden)
            self._outputs = stage.build(stored.architecture, weights, form, hidden).values()
            weights.release()
        form.end_block()
        self.caches = caches_of(form, stored.architecture)

    @property
    def residual(self) -> np.ndarray:
        """That of every token of the last step, before the head."""
        return self._form.hidden.values

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        self._form.feed(batch, hidden)
        self._form.program.run()
        return tuple(output.values for output in self._outputs)


def caches_of(form: CpuForm, model: Architecture) -> CacheTensors:
    return {
        (part, layer): CacheTensor(part, model.layer(layer).mixer, cache, methodcaller("transpose", _AXES[part]))
        for parts, caches in ((list(_AXES)[:2], form.kv_caches), (list(_AXES)[2:], form.state_caches))
        for layer, pair in caches.items()
        for part, cache in zip(parts, pair, strict=True)
    }
