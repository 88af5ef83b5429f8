"""Compresses a checkpoint's weights with NNCF as a graph asks for them."""

import numpy as np

import ovserve.graphs.runtime  # noqa: F401  (turns NNCF's telemetry off)

# isort: split
from nncf import CompressWeightsMode
from nncf.quantization.algorithms.weight_compression.config import WeightCompressionConfig
from nncf.quantization.algorithms.weight_compression.weight_lowering import do_integer_quantization
from nncf.tensor import Tensor as NncfTensor

from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.recipe import Bits, Recipe
from ovserve.graphs.errors import ModelError
from ovserve.graphs.weights import Matrix, Tensor, pack_nibbles

_MODES = {4: CompressWeightsMode.INT4_SYM, 8: CompressWeightsMode.INT8_SYM}


class CompressedWeights:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self._checkpoint, self._recipe = checkpoint, recipe

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        bits, group = self._recipe.choose(name, columns)
        with np.errstate(over="ignore"):
            slices = [_compress(part, bits, group) for part in self._checkpoint.matrix_slices(name, rows, columns)]
        arrays = [np.concatenate(parts) for parts in zip(*slices, strict=True)]
        if not np.isfinite(arrays[-1]).all():
            raise ModelError(f"The weight {name} is too large for float16.")
        return Matrix(name, *arrays)

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, self._checkpoint.floats(name, shape))


def _compress(weight: np.ndarray, bits: Bits, group: int) -> tuple[np.ndarray, ...]:
    """The values, and their scales if they have any."""
    if bits == 16:
        return (weight.astype(np.float16),)
    config = WeightCompressionConfig(_MODES[bits])
    compressed = do_integer_quantization(NncfTensor(weight.reshape(-1, group)), config, reduction_axes=1)
    values = compressed.tensor.data.reshape(weight.shape)
    scales = compressed.scale.data.reshape(len(weight), -1).astype(np.float16)
    # NNCF's next call writes over the buffer that it returned.
    return pack_nibbles(values) if bits == 4 else values.copy(), scales
