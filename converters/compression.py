"""A checkpoint's weights, compressed with NNCF a slice at a time."""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

import ovserve.graphs.runtime  # noqa: F401  (turns NNCF's telemetry off)

# isort: split
from nncf import CompressWeightsMode
from nncf.quantization.algorithms.weight_compression.config import WeightCompressionConfig
from nncf.quantization.algorithms.weight_compression.weight_lowering import do_integer_quantization
from nncf.tensor import Tensor as NncfTensor

from ovserve.common.manifest import Recipe
from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.prefetch import Span
from ovserve.converters.recipe import RecipeOutline
from ovserve.errors import ModelError
from ovserve.graphs.weights import Matrix, Tensor, is_routed, pack_nibbles

_MODES = {4: CompressWeightsMode.INT4_SYM, 8: CompressWeightsMode.INT8_SYM}


class CompressedWeights(RecipeOutline):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._checkpoint = checkpoint

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        self._checkpoint.check_matrix(matrix := super().matrix(name, rows, columns))
        return matrix

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._checkpoint.check_floats(tensor := super().floats(name, shape))
        return tensor

    def contents(self, weights: list[Matrix | Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        for group in _read_together(weights):
            if isinstance(group, Tensor):
                yield group, self._checkpoint.floats(group)
            else:
                yield from (part for _, parts in self.slices(group) for part in parts)

    def spans(self, weights: list[Matrix | Tensor]) -> Iterator[Span]:
        for group in _read_together(weights):
            if isinstance(group, Tensor):
                yield from self._checkpoint.floats_spans(group)
            else:
                yield from self._checkpoint.matrix_spans(*group)

    def slices(
        self, matrices: list[Matrix], compress: Callable[[np.ndarray], tuple[np.ndarray, ...]] | None = None
    ) -> Iterator[tuple[np.ndarray, list[tuple[Tensor, np.ndarray]]]]:
        """Some of the checkpoint's rows, and their pieces of a matrix's values and scales."""
        for matrix, rows in self._checkpoint.matrix_slices(*matrices):
            with np.errstate(over="ignore"):
                parts = compress(rows) if compress else _compress(rows, matrix.bits, matrix.groups)
            if not np.isfinite(parts[-1]).all():
                raise ModelError(f"The weight {matrix.values.name} is too large for float16.")
            yield rows, list(zip(matrix.parts, parts, strict=False))


def _read_together(weights: list[Matrix | Tensor]) -> Iterator[Tensor | list[Matrix]]:
    """An expert's three matrices are neighbours in a checkpoint, so a layer's experts are read one by one."""
    for routed, run in groupby(weights, lambda weight: is_routed(weight.parts[0].name)):
        if routed:
            yield [weight for weight in run if isinstance(weight, Matrix)]
        else:
            yield from (weight if isinstance(weight, Tensor) else [weight] for weight in run)


def _compress(rows: np.ndarray, bits: int, groups: int) -> tuple[np.ndarray, ...]:
    """The values, and their scales if they have any. NNCF's next call writes over the values."""
    if bits == 16:
        return (rows.astype(np.float16),)
    grouped = NncfTensor(rows.reshape(len(rows) * groups, -1))
    compressed = do_integer_quantization(grouped, WeightCompressionConfig(_MODES[bits]), reduction_axes=1)
    values = compressed.tensor.data
    return pack_nibbles(values) if bits == 4 else values, compressed.scale.data.astype(np.float16)
