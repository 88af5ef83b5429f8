"""Kernels that treat each token's row alone. Each has one job for each row."""

from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Bytes, Floats, Ints, Kernel, at, kernel
from ovserve.graphs.kernels.scalar import copy, f32, sigmoid, sum_of_squares

_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = _GELU_LINEAR * 0.044715


@cache
def rms_norm(epsilon: float) -> Kernel:
    def rms_norm(
        first: int, last: int, _scratch: Bytes, x: Floats, stride: int, heads: int, size: int, gain: Floats, out: Floats
    ) -> None:
        for row in range(first, last):
            for head in range(heads):
                source, target = at(x, row * stride + head * size), at(out, row * stride + head * size)
                scale = f32(1) / np.sqrt(sum_of_squares(source, size) / f32(size) + f32(epsilon))
                for i in range(size):
                    target[i] = source[i] * scale * gain[i]

    return kernel(rms_norm)


@cache
def rotate() -> Kernel:
    """RoPE, in place: element i of each head turns with element i + half."""

    def rotate(
        first: int,
        last: int,
        _scratch: Bytes,
        x: Floats,
        stride: int,
        heads: int,
        size: int,
        half: int,
        cos: Floats,
        sin: Floats,
    ) -> None:
        for row in range(first, last):
            row_cos, row_sin = at(cos, row * half), at(sin, row * half)
            for head in range(heads):
                low = at(x, row * stride + head * size)
                high = at(low, half)
                for i in range(half):
                    a, b = low[i], high[i]
                    low[i] = a * row_cos[i] - b * row_sin[i]
                    high[i] = b * row_cos[i] + a * row_sin[i]

    return kernel(rotate)


@cache
def gate(activation: str, single: bool) -> Kernel:
    """In place: x *= activation(gates). A row may have a single gate."""
    silu, gelu = activation == "silu", activation == "gelu_tanh"

    def gate(
        first: int, last: int, _scratch: Bytes, x: Floats, stride: int, gates: Floats, gate_stride: int, width: int
    ) -> None:
        for row in range(first, last):
            values, row_gates = at(x, row * stride), at(gates, row * gate_stride)
            for i in range(width):
                g = row_gates[0 if single else i]
                if gelu:  # (1 + tanh(u)) / 2 is sigmoid(2u)
                    values[i] *= sigmoid(g * (f32(_GELU_LINEAR) + f32(_GELU_CUBIC) * g * g)) * g
                else:
                    values[i] *= sigmoid(g) * g if silu else sigmoid(g)

    return kernel(gate)


@cache
def scale_columns() -> Kernel:
    def scale_columns(
        first: int, last: int, _scratch: Bytes, x: Floats, stride: int, width: int, scales: Floats, out: Floats
    ) -> None:
        for row in range(first, last):
            for i in range(width):
                out[row * stride + i] = x[row * stride + i] * scales[i]

    return kernel(scale_columns)


@cache
def add() -> Kernel:
    """In place. With a stride of 0, every row gets the same terms."""

    def add(
        first: int, last: int, _scratch: Bytes, x: Floats, stride: int, terms: Floats, term_stride: int, width: int
    ) -> None:
        for row in range(first, last):
            values, row_terms = at(x, row * stride), at(terms, row * term_stride)
            for i in range(width):
                values[i] += row_terms[i]

    return kernel(add)


@cache
def gather() -> Kernel:
    def gather(first: int, last: int, _scratch: Bytes, x: Floats, stride: int, rows: Ints, out: Floats) -> None:
        for row in range(first, last):
            copy(at(x, rows[row] * stride), at(out, row * stride), stride)

    return kernel(gather)


@cache
def clear() -> Kernel:
    def clear(first: int, last: int, _scratch: Bytes, x: Floats, stride: int) -> None:
        for i in range(first * stride, last * stride):
            x[i] = 0

    return kernel(clear)
