"""Named weights as they are stored, and the source that a graph asks for them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Tensor:
    """A small weight that always stays in float32."""

    name: str
    values: np.ndarray


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [rows, columns], one row for each output.

    `values` is float16, int8, or uint8 that holds two signed 4-bit values, the low nibble first.
    `scales` is float16 [rows, groups], and None for float16 values.
    """

    name: str
    values: np.ndarray
    scales: np.ndarray | None = None

    @property
    def bits(self) -> int:
        return 4 if self.values.dtype == np.uint8 else 8 * self.values.itemsize

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def columns(self) -> int:
        return self.values.shape[1] * (2 if self.bits == 4 else 1)

    @property
    def groups(self) -> int:
        return 1 if self.scales is None else self.scales.shape[1]

    def decompress(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The chosen rows in float32."""
        values = self.values[rows]
        if self.scales is None:
            return values.astype(np.float32)
        if self.bits == 4:
            signed = values.view(np.int8)
            values = np.stack([signed << 4 >> 4, signed >> 4], axis=-1)
        grouped = values.reshape(len(values), self.groups, -1) * self.scales[rows].astype(np.float32)[..., None]
        return grouped.reshape(len(values), self.columns)


class Weights(Protocol):
    """A checkpoint while converting, stored IR while loading. A missing or misshapen weight is a `ModelError`."""

    def matrix(self, name: str, rows: int, columns: int) -> Matrix: ...

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Pack int8 values in [-8, 7] as `Matrix` holds them."""
    pairs = np.ascontiguousarray(values).view(np.uint16)
    return ((pairs & 0x0F) | (pairs >> 4 & 0xF0)).astype(np.uint8)
