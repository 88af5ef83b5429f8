"""Reads a checkpoint by the names that the decoder uses."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from msgspec import structs

from ovserve.common.manifest import CONFIG
from ovserve.converters.formats import MLX, fp8_block
from ovserve.converters.layout import GATED_HALVES, gated_rows, is_routed
from ovserve.converters.prefetch import Span
from ovserve.converters.readahead import read_ahead, slices
from ovserve.converters.roots import account_for, find_roots
from ovserve.converters.shards import Shards
from ovserve.converters.source import Source
from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.weights import Matrix, Tensor

_VISION, _MTP = "vision.", "mtp."
_DECODED_AT_ONCE = 3

# A tensor, its shape, and some of its rows.
_Piece = tuple[str, tuple[int, ...], range]


class Checkpoint:
    def __init__(self, source: Source, declared: Architecture) -> None:
        self._name, self._shards = source.name, Shards(source, fp8_block(source.read_json(CONFIG)))
        if self._shards.saved_by_mlx and (declared.delta_net or declared.experts):  # which it lays out in its own way
            raise ModelError(f"{source.name} {MLX}.")
        self._roots = roots = find_roots(self._shards.keys, source.name)
        self._embeddings = roots.embeddings
        if declared.tied and roots.head and roots.embeddings not in self._shards.keys:
            self._embeddings = roots.head  # a saver may keep either of a tied pair
        # The tensors decide. A fine-tune may drop the tower or the MTP head, or train a head that its config ties.
        self.model = structs.replace(
            declared,
            tied=declared.tied and roots.head in (None, self._embeddings),
            vision=None if roots.vision is None else declared.vision,
            has_mtp=declared.has_mtp and roots.mtp is not None,
        )

    def check_matrix(self, matrix: Matrix) -> None:
        for key, shape, _ in self._pieces(matrix):
            self._shards.check(key, shape)

    def check_floats(self, tensor: Tensor) -> None:
        self._shards.check(*self._vector(tensor)[:2])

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
            first = matrix.columns * (matrix.values.name == "mtp.fc_hidden")
            return matrix, self._shards.read(*piece)[:, first : first + matrix.columns]

        return read_ahead(decode, self._in_turn(matrices), _DECODED_AT_ONCE)

    def floats(self, tensor: Tensor) -> np.ndarray:
        key, shape, finish = self._vector(tensor)
        return finish(self._shards.read(key, shape))

    def matrix_spans(self, *matrices: Matrix) -> list[Span]:
        return [span for _, piece in self._in_turn(matrices) for span in self._shards.spans(*piece)]

    def floats_spans(self, tensor: Tensor) -> list[Span]:
        return self._shards.spans(*self._vector(tensor)[:2])

    def _in_turn(self, matrices: tuple[Matrix, ...]) -> Iterator[tuple[Matrix, _Piece]]:
        def sliced(matrix: Matrix) -> Iterator[tuple[Matrix, _Piece]]:
            for key, shape, span in self._pieces(matrix):
                for rows in [span] if is_routed(matrix.values.name) else slices(span, matrix.columns):
                    yield matrix, (key, shape, rows)

        return chain.from_iterable(zip(*map(sliced, matrices), strict=True))

    def _vector(self, tensor: Tensor) -> tuple[str, tuple[int, ...], Callable[[np.ndarray], np.ndarray]]:
        """A small weight's key and stored shape, and what makes it of the stored values."""
        name, shape, model = tensor.name, tensor.shape, self.model
        block, _, leaf = name.rpartition(".")
        attention, _, projection = block.rpartition(".")
        if leaf == "decay_rate":
            return self._rooted(f"{block}.A_log"), shape, lambda values: -np.exp(values)
        if leaf == "bias" and model.attention.gated and projection in GATED_HALVES:
            rows = np.concatenate(gated_rows(model, projection))
            return self._rooted(f"{attention}.q_proj.bias"), (2 * shape[0],), lambda both: both[rows]
        if leaf.endswith("bias"):
            return self._rooted(name), shape, np.asarray
        # DeltaNet's own norm and the tower's are never zero-centred.
        plain = block.endswith("linear_attn") or name.startswith(_VISION)
        centred = model.zero_centred_norms and "norm" in leaf and not plain
        return self._key(name), shape, lambda values: values + 1 if centred else values

    def _pieces(self, matrix: Matrix) -> list[_Piece]:
        name, rows, columns = matrix.values.name, matrix.rows, matrix.columns
        block, _, leaf = name.rpartition(".")
        if name.startswith("mtp.fc_"):  # of the embedding and the hidden state, side by side
            return [(self._key("mtp.fc"), (rows, 2 * columns), range(rows))]
        if self.model.attention.gated and leaf in GATED_HALVES:
            return [(self._key(f"{block}.q_proj"), (2 * rows, columns), span) for span in gated_rows(self.model, leaf)]
        if not (self.model.experts and is_routed(name)):
            return [(self._key(name), (rows, columns), range(rows))]

        count, prefix = self.model.experts.count, self._rooted(block)
        each = rows // count
        if f"{prefix}.down_proj" not in self._shards.keys:
            return [(f"{prefix}.{expert}.{leaf}.weight", (each, columns), range(each)) for expert in range(count)]
        # Fused, each expert has its gate rows and then its up rows.
        fused, height = ("down_proj", each) if leaf == "down_proj" else ("gate_up_proj", 2 * each)
        starts = range(each * (leaf == "up_proj"), count * height, height)
        return [(f"{prefix}.{fused}", (count, height, columns), range(start, start + each)) for start in starts]

    def _rooted(self, name: str) -> str:
        for prefix, root in ((_VISION, self._roots.vision), (_MTP, self._roots.mtp)):
            if name.startswith(prefix):
                return f"{root}{name.removeprefix(prefix)}"
        return self._roots.text + name

    def _key(self, name: str) -> str:
        if name in ("head", "head_rows") and not self.model.tied:
            return self._roots.head or "lm_head.weight"
        if name in ("embeddings", "head"):
            return self._embeddings
        return self._roots.norm if name == "norm" else f"{self._rooted(name)}.weight"
