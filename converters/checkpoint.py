"""Reads a checkpoint by the names that its family uses."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from ovserve.common.manifest import CONFIG
from ovserve.converters.formats import MLX, fp8_block
from ovserve.converters.prefetch import Span
from ovserve.converters.readahead import read_ahead, slices
from ovserve.converters.roots import account_for, find_roots
from ovserve.converters.shards import Shards
from ovserve.converters.source import Source
from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture, Location
from ovserve.graphs.extras import MTP, VISION
from ovserve.graphs.weights import Matrix, Tensor, is_routed

_DECODED_AT_ONCE = 3

# A tensor, its shape, and some of its rows.
_Piece = tuple[str, tuple[int, ...], range]


class Checkpoint:
    def __init__(self, source: Source, declared: Architecture) -> None:
        self._name, self._shards = source.name, Shards(source, fp8_block(source.read_json(CONFIG)))
        # MLX lays these out in its own way.
        if self._shards.saved_by_mlx and any(layer.delta_net or layer.experts for layer in declared.layers):
            raise ModelError(f"{source.name} {MLX}.")
        self._roots = roots = find_roots(self._shards.keys, declared.root_markers, source.name)
        self._embeddings = roots.embeddings
        if declared.tied and roots.head and roots.embeddings not in self._shards.keys:
            self._embeddings = roots.head  # a saver may keep either of a tied pair
        # The tensors decide. A fine-tune may drop the tower or the MTP head, or train a head that its config ties.
        self.model = replace(
            declared,
            tied=declared.tied and roots.head in (None, self._embeddings),
            vision=None if roots.vision is None else declared.vision,
            mtp=None if roots.mtp is None else declared.mtp,
        )

    def check_matrix(self, matrix: Matrix) -> None:
        for key, shape, _ in self._pieces(matrix):
            self._shards.check(key, shape)

    def check_floats(self, tensor: Tensor) -> None:
        found = self._locate(tensor)
        self._shards.check(found.key, found.shape)

    def check_the_rest(self) -> None:
        """After every weight of the model has been checked."""
        roots, used = self._roots, self._shards.checked
        blocks = [f"{roots.text}layers.{index}." for index in range(len(self.model.layers))]
        blocks += [key.removesuffix("weight") for key in (self._embeddings, roots.norm, roots.head) if key]
        blocks += [roots.vision] if roots.vision and self.model.vision else []
        account_for(self._shards.keys - used, tuple(blocks), self._name)

    def matrix_slices(self, *matrices: Matrix) -> Iterator[tuple[Matrix, np.ndarray]]:
        """Some rows at a time, in float32. The matrices of routed experts take turns, with one expert's rows each."""

        def decode(part: tuple[Matrix, _Piece]) -> tuple[Matrix, np.ndarray]:
            matrix, piece = part
            first = self._locate(matrix.values).first_column
            return matrix, self._shards.read(*piece)[:, first : first + matrix.columns]

        return read_ahead(decode, self._in_turn(matrices), _DECODED_AT_ONCE)

    def floats(self, tensor: Tensor) -> np.ndarray:
        found = self._locate(tensor)
        values = self._shards.read(found.key, found.shape)
        return found.finish(values[np.concatenate(found.rows)] if found.rows else values)

    def matrix_spans(self, *matrices: Matrix) -> list[Span]:
        return [span for _, piece in self._in_turn(matrices) for span in self._shards.spans(*piece)]

    def floats_spans(self, tensor: Tensor) -> list[Span]:
        found = self._locate(tensor)
        return self._shards.spans(found.key, found.shape)

    def _in_turn(self, matrices: tuple[Matrix, ...]) -> Iterator[tuple[Matrix, _Piece]]:
        def sliced(matrix: Matrix) -> Iterator[tuple[Matrix, _Piece]]:
            for key, shape, span in self._pieces(matrix):
                for rows in [span] if is_routed(matrix.values.name) else slices(span, matrix.columns):
                    yield matrix, (key, shape, rows)

        return chain.from_iterable(zip(*map(sliced, matrices), strict=True))

    def _pieces(self, matrix: Matrix) -> list[_Piece]:
        name, columns = matrix.values.name, matrix.columns
        if not is_routed(name):
            found = self._locate(matrix.values)
            return [(found.key, found.shape, rows) for rows in found.rows or [range(matrix.rows)]]

        module, _, leaf = name.rpartition(".")
        spec = next(layer.experts for layer in self.model.every_layer if layer.experts)
        prefix, each = self._rooted(module), matrix.rows // spec.count
        if f"{prefix}.down_proj" not in self._shards.keys:
            return [(f"{prefix}.{expert}.{leaf}.weight", (each, columns), range(each)) for expert in range(spec.count)]
        # Fused, each expert has its gate rows and then its up rows.
        fused, height = ("down_proj", each) if leaf == "down_proj" else ("gate_up_proj", 2 * each)
        starts = range(each * (leaf == "up_proj"), spec.count * height, height)
        return [(f"{prefix}.{fused}", (spec.count, height, columns), range(start, start + each)) for start in starts]

    def _locate(self, tensor: Tensor) -> Location:
        """With its whole key."""
        if tensor.name in ("head", "head_rows") and not self.model.tied:
            return Location(self._roots.head or "lm_head.weight", tensor.shape)
        if tensor.name in ("embeddings", "head"):
            return Location(self._embeddings, tensor.shape)
        found = self.model.locate(tensor.name, tensor.shape)
        return replace(found, key=self._roots.norm if found.key == "norm.weight" else self._rooted(found.key))

    def _rooted(self, key: str) -> str:
        part, _, rest = key.partition(".")
        root = {VISION: self._roots.vision, MTP: self._roots.mtp}.get(part)
        return self._roots.text + key if root is None else root + rest
