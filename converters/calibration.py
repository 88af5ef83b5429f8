"""Runs a short text through each stage as it is converted, so that every matrix is rounded with its inputs in hand.

The checkpoint is still read once, a slice at a time: each slice is multiplied, compressed and written in turn.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ovserve.common.manifest import TOKENIZER_JSON
from ovserve.converters.compression import CompressedWeights
from ovserve.converters.rounding import Importance
from ovserve.converters.writer import Put
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.extras import MTP
from ovserve.graphs.forms.eager import EagerForm
from ovserve.graphs.forms.form import ExpertWeights
from ovserve.graphs.stages import Stage
from ovserve.graphs.stored_weights import StoredWeights
from ovserve.graphs.weights import Matrix, Tensor
from ovserve.system.held_files import delete_file

_MOST_TOKENS = 1024


class Calibration:
    def __init__(self, model: Architecture, weights: CompressedWeights, folder: Path, stages: list[Stage]) -> None:
        self._model, self._folder, self._stages = model, folder, stages
        self._form = _CalibratingForm(model, weights)

    def fill(self, stage: Stage, put: Put) -> None:
        """The embeddings and the stages before this one must have been written."""
        form, place = self._form, self._stages.index(stage)
        form.put = put
        hidden = np.load(self._saved(place - 1)) if place else self._embedded()
        if stage.name == MTP:
            form.embedded = np.roll(self._embedded(), -1, axis=0)
        # The state is kept on disk, so that an interrupted pull resumes with the same.
        np.save(self._saved(place), next(iter(stage.build(self._model, form, form, hidden).values())))
        delete_file(self._saved(place - 2))

    def clean_up(self) -> None:
        for place in range(len(self._stages)):
            delete_file(self._saved(place))

    def _saved(self, place: int) -> Path:
        return self._folder / f"calibration{place}.npy"

    def _embedded(self) -> np.ndarray:
        text = (files("ovserve.configs.texts") / "calibration.txt").read_text(encoding="utf-8")
        tokens = Tokenizer.from_file(str(self._folder / TOKENIZER_JSON)).encode(text).ids[:_MOST_TOKENS]
        table = StoredWeights(self._folder / "embeddings.xml").matrix(
            "embeddings", self._model.vocabulary, self._model.hidden
        )
        return table.decompress(np.array(tokens))


class _CalibratingForm(EagerForm):
    """It reads the checkpoint, and writes each weight as it is used. So it is the source of its own weights."""

    put: Put

    def __init__(self, model: Architecture, weights: CompressedWeights) -> None:
        super().__init__(model)
        self._weights = weights

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return self._weights.matrix(name, rows, columns)

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        ((outline, data),) = self._weights.contents([self._weights.floats(name, shape)])
        self.put(outline, data)
        return Tensor(name, outline.element, shape, data)

    def linear(self, x: np.ndarray, matrix: Matrix, residual: np.ndarray | None) -> np.ndarray:
        if matrix.values.name != "head":
            return super().linear(x, matrix, residual)
        deque(self.rows(x, matrix), 0)  # nothing comes after the logits, and they would take a gigabyte
        return x[:, :0]

    def rows(self, x: np.ndarray, matrix: Matrix) -> Iterator[np.ndarray]:
        if not matrix.input_scales:
            yield from self._written([matrix])
            return
        importance = Importance(x)
        yield from self._written([matrix], partial(importance.round, groups=matrix.groups))
        self.put(matrix.input_scales, importance.input_scales)

    def expert_rows(self, weights: ExpertWeights, count: int) -> Iterator[np.ndarray]:
        """An expert sees too few tokens to be calibrated, so it is rounded plainly."""
        return self._written([weights.gate, weights.up, weights.down])

    def _written(
        self, matrices: list[Matrix], compress: Callable[[np.ndarray], tuple[np.ndarray, ...]] | None = None
    ) -> Iterator[np.ndarray]:
        """Each slice of the checkpoint's rows."""
        for rows, parts in self._weights.slices(matrices, compress):
            for tensor, piece in parts:
                self.put(tensor, piece)
            yield rows
