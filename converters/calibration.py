"""Runs a short text through each stage as it is converted, so that every matrix is rounded with its inputs in hand.

The checkpoint is still read once, a slice at a time: each slice is multiplied, compressed and written in turn.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ovserve.common.manifest import TOKENIZER_JSON
from ovserve.converters.compression import CompressedWeights
from ovserve.converters.eager import EagerOperations
from ovserve.converters.rounding import Importance
from ovserve.converters.writer import Put
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.decoder import MTP
from ovserve.graphs.forms.form import ExpertWeights
from ovserve.graphs.stages import Stage
from ovserve.graphs.stored_weights import StoredWeights
from ovserve.graphs.weights import Matrix, Tensor
from ovserve.system.held_files import delete_file

_MOST_TOKENS = 1024


class Calibration:
    def __init__(self, model: Architecture, weights: CompressedWeights, folder: Path, stages: list[Stage]) -> None:
        self._model, self._weights, self._folder, self._stages = model, weights, folder, stages
        self._operations = EagerOperations(model)

    def fill(self, stage: Stage, put: Put) -> None:
        """The embeddings and the stages before this one must have been written."""
        form, place = _Form(self._model, self._weights, self._operations, put), self._stages.index(stage)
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


class _Form:
    """A form of arrays, and the source of its own weights."""

    embedded: np.ndarray

    def __init__(self, model: Architecture, weights: CompressedWeights, operations: EagerOperations, put: Put) -> None:
        self._model, self._weights, self._operations, self._put = model, weights, operations, put
        self.matrix = weights.matrix

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        ((outline, data),) = self._weights.contents([self._weights.floats(name, shape)])
        self._put(outline, data)
        return Tensor(name, outline.element, shape, data)

    def linear(self, x: np.ndarray, matrix: Matrix, residual: np.ndarray | None) -> np.ndarray:
        # Nothing comes after the scores of the vocabulary.
        product = np.empty((len(x), 0 if matrix.values.name == "head" else matrix.rows), np.float32)
        first, importance = 0, Importance(x) if matrix.input_scales else None
        for rows in self._written([matrix], partial(importance.round, groups=matrix.groups) if importance else None):
            if product.size:
                product[:, first : first + len(rows)] = x @ rows.T
            first += len(rows)
        if importance and matrix.input_scales:
            self._put(matrix.input_scales, importance.input_scales)
        return product if residual is None else residual + product

    def experts(self, x: np.ndarray, logits: np.ndarray, weights: ExpertWeights, residual: np.ndarray) -> np.ndarray:
        """An expert sees too few tokens to be calibrated, so it is rounded plainly."""
        mixture, chosen = self._operations.run("route", logits)
        total, rows = residual.copy(), self._written([weights.gate, weights.up, weights.down])
        for expert, (gate, up, down) in enumerate(zip(rows, rows, rows, strict=True)):
            tokens, ranks = np.nonzero(chosen == expert)
            half = x[tokens] @ gate.T / 2
            gated = half * (1 + np.tanh(half)) * (x[tokens] @ up.T)  # SiLU, in a form that can't overflow
            total[tokens] += mixture[tokens, ranks, None] * (gated @ down.T)
        return total

    def cleared(self, residual: np.ndarray) -> None:
        return None

    def end_block(self) -> None:
        pass

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        """The operations that have no matrix."""
        return lambda *arguments, **options: self._operations.run(operation, *arguments, **options)[0]

    def _written(
        self, matrices: list[Matrix], compress: Callable[[np.ndarray], tuple[np.ndarray, ...]] | None = None
    ) -> Iterator[np.ndarray]:
        """Each slice of the checkpoint's rows."""
        for rows, parts in self._weights.slices(matrices, compress):
            for tensor, piece in parts:
                self._put(tensor, piece)
            yield rows
