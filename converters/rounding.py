"""Rounds a matrix to 4 bits where its inputs say that precision matters."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Bytes, Floats, at, callable_kernel
from ovserve.graphs.kernels.scalar import f32, larger
from ovserve.graphs.weights import pack_nibbles

# As in AWQ, a column is enlarged by this power of its input's size before it is rounded, and the input shrunk to match.
_STRENGTH = 0.3
# A group's largest weight is tried at these levels: 7, 7.5 and so on.
_FIRST_LEVEL, _LEVEL_STEP, _LEVELS = 7.0, 0.5, 6


class Importance:
    def __init__(self, inputs: np.ndarray) -> None:
        """The first token counts: models park their attention on it, through a few huge activations."""
        energy = np.einsum("tw,tw->w", inputs, inputs, dtype=np.float64)
        energy = energy + 1e-3 * np.median(energy) + 1e-30 if np.isfinite(energy).all() else np.ones_like(energy)
        energy /= np.exp(np.log(energy).mean())
        self._gains = np.clip(energy ** (_STRENGTH / 2), 1 / 64, 64).astype(np.float32)
        self._weights = (energy / energy.max() / self._gains**2).astype(np.float32)
        self.input_scales = 1 / self._gains

    def round(self, rows: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """The packed values, and a scale for each group."""
        enlarged, values = rows * self._gains, np.empty(rows.shape, np.int8)
        scales = np.empty((len(rows), groups), np.float32)
        _search()(enlarged, self._weights, scales.size, groups, rows.shape[1] // groups, values, scales)
        return pack_nibbles(values), scales.astype(np.float16)


@cache
def _search() -> Callable[..., int]:
    def search(x: Floats, weights: Floats, count: int, groups: int, size: int, values: Bytes, scales: Floats) -> None:
        for index in range(count):
            group, weight = at(x, index * size), at(weights, index % groups * size)
            highest = lowest = f32(0)
            for i in range(size):
                highest, lowest = larger(highest, group[i]), larger(lowest, -group[i])
            # The values run from -8 to 7, so the largest weight goes on the negative side.
            unit = f32(-1) / (highest + f32(1e-30)) if highest >= lowest else f32(1) / lowest
            best_fit, scale = f32(0), f32(0)
            for level in range(_LEVELS):
                inverse, product, square = unit * f32(_FIRST_LEVEL + level * _LEVEL_STEP), f32(0), f32(1e-30)
                for i in range(size):
                    rounded = -larger(f32(-7), -larger(f32(-8), np.rint(group[i] * inverse)))
                    product += weight[i] * rounded * group[i]
                    square += weight[i] * rounded * rounded
                # The least-squares scale for these values removes this much of the weighted error.
                if product / square * product > best_fit:
                    best_fit, scale = product / square * product, product / square
            scales[index], inverse = scale, f32(1) / scale if scale else f32(0)
            for i in range(size):
                values[index * size + i] = np.int32(-larger(f32(-7), -larger(f32(-8), np.rint(group[i] * inverse))))

    return callable_kernel(search)
