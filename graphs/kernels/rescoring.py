"""Scores chosen rows of an 8-bit table, read in place, against one hidden state."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Bytes, Floats, Longs, at, callable_kernel
from ovserve.graphs.kernels.emitter import Emitter, Value, emitted
from ovserve.graphs.kernels.scalar import f32
from ovserve.graphs.weights import Matrix

_ROWS_AHEAD = 4


def rescore(table: Matrix, tokens: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`tokens` is int64 and `hidden` float32, both contiguous."""
    assert table.scales is not None
    products = np.empty(len(tokens), np.float32)
    _products()(table.values.values, table.columns, tokens, len(tokens), hidden, products)
    return products * table.scales.values[tokens, 0]


@emitted()
def _prefetch(e: Emitter, address: Value) -> None:
    e.prefetch(address)


@cache
def _products() -> Callable[..., int]:
    def products(table: Bytes, columns: int, tokens: Longs, count: int, hidden: Floats, out: Floats) -> None:
        for index in range(count):
            ahead = at(table, tokens[min(index + _ROWS_AHEAD, count - 1)] * columns)
            for line in range(0, columns, 64):
                _prefetch(at(ahead, line))
            row, total = at(table, tokens[index] * columns), f32(0)
            for i in range(columns):
                total += f32(row[i]) * hidden[i]
            out[index] = total

    return callable_kernel(products)
