"""Runs a model on our CPU kernels."""

import numpy as np

from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Batch, Capacity
from ovserve.graphs.forms.cpu import CpuForm
from ovserve.graphs.kernels.isa import Isa
from ovserve.graphs.kernels.program import Team


class CpuRunner:
    def __init__(self, stored: StoredModel, capacity: Capacity, isa: Isa, threads: int, *, exact: bool) -> None:
        self._team = Team(threads)
        self._form = form = CpuForm(stored.architecture, capacity, isa, self._team, exact=exact)
        hidden = form.embeddings
        for decoder, layers in stored.layer_stages():
            hidden = decoder.layers(form, hidden, layers)
        self._final, self._scores = stored.head_stage().head(form, form.pick(hidden))

    def forward(self, batch: Batch, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._form.feed(batch, embeddings)
        self._form.program.run()
        return self._final.first(len(batch.picked)), self._scores.first(len(batch.picked))

    def close(self) -> None:
        self._team.close()
