"""A checkpoint's weights, compressed with NNCF a slice at a time."""

from collections.abc import Callable, Iterator

import numpy as np

import ovserve.graphs.runtime  # noqa: F401  (turns NNCF's telemetry off)

# isort: split
from nncf import CompressWeightsMode
from nncf.quantization.algorithms.weight_compression.config import WeightCompressionConfig
from nncf.quantization.algorithms.weight_compression.weight_lowering import do_integer_quantization
from nncf.tensor import Tensor as NncfTensor

from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.recipe import Recipe, RecipeOutline
from ovserve.graphs.errors import ModelError
from ovserve.graphs.weights import Matrix, Tensor, pack_nibbles

_MODES = {4: CompressWeightsMode.INT4_SYM, 8: CompressWeightsMode.INT8_SYM}


class CompressedWeights(RecipeOutline):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._checkpoint = checkpoint

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        self._checkpoint.check_matrix(name, rows, columns)
        return super().matrix(name, rows, columns)

    def contents(self, weight: Matrix | Tensor) -> Iterator[tuple[Tensor, np.ndarray]]:
        if isinstance(weight, Tensor):
            yield weight, self._checkpoint.floats(weight.name, weight.shape)
            return
        for _, parts in self.slices(weight):
            yield from parts

    def slices(
        self, matrix: Matrix, compress: Callable[[np.ndarray], tuple[np.ndarray, ...]] | None = None
    ) -> Iterator[tuple[np.ndarray, list[tuple[Tensor, np.ndarray]]]]:
        """Some of the checkpoint's rows, and their pieces of the matrix's values and scales."""
        for rows in self._checkpoint.matrix_slices(matrix.values.name, matrix.rows, matrix.columns):
            with np.errstate(over="ignore"):
                parts = compress(rows) if compress else _compress(rows, matrix.bits, matrix.groups)
            if not np.isfinite(parts[-1]).all():
                raise ModelError(f"The weight {matrix.values.name} is too large for float16.")
            yield rows, list(zip(matrix.parts, parts, strict=False))


def _compress(rows: np.ndarray, bits: int, groups: int) -> tuple[np.ndarray, ...]:
    """The values, and their scales if they have any. NNCF's next call writes over the values."""
    if bits == 16:
        return (rows.astype(np.float16),)
    grouped = NncfTensor(rows.reshape(len(rows) * groups, -1))
    compressed = do_integer_quantization(grouped, WeightCompressionConfig(_MODES[bits]), reduction_axes=1)
    values = compressed.tensor.data
    return pack_nibbles(values) if bits == 4 else values, compressed.scale.data.astype(np.float16)
