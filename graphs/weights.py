"""Named weights as they are stored, and the source that a graph asks for them."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

# OpenVINO's names for element types. Two 4-bit values share a byte, the low nibble first.
DTYPES = {"i4": np.uint8, "u4": np.uint8, "i8": np.int8, "u8": np.uint8, "f16": np.float16, "f32": np.float32}
SCALES, ZEROS, INPUT_SCALES = "/scales", "/zeros", "/input_scales"


@dataclass(frozen=True)
class Tensor:
    """A constant of the IR. Without `data` it is an outline, which is enough to plan or to lay out a file."""

    name: str
    element: str
    shape: tuple[int, ...]
    data: np.ndarray | None = None

    @property
    def parts(self) -> list["Tensor"]:
        return [self]

    @property
    def bits(self) -> int:
        return int(self.element.lstrip("biuf"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * self.bits / 8)

    @property
    def values(self) -> np.ndarray:
        """4-bit values are flat and still packed."""
        assert self.data is not None
        flat = self.data.reshape(-1).view(DTYPES[self.element])
        return flat if self.bits == 4 else flat.reshape(self.shape)

    def reshaped(self, *shape: int) -> "Tensor":
        return replace(self, shape=shape)

    def unpacked(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The chosen rows of a 2-D tensor, with one element for each value."""
        if self.bits != 4:
            return self.values[rows]
        if self.shape[1] % 2:  # rows don't start on bytes
            return _nibbles(self.values, self.element)[: self.size].reshape(self.shape)[rows]
        return _nibbles(self.values.reshape(self.shape[0], -1)[rows], self.element)


@dataclass(frozen=True)
class Matrix:
    """A weight with one row for each output: (values - zeros) * scales, applied to x * input_scales.

    Values are float16, signed integers, or unsigned integers with zero points. Experts lie one below another.
    """

    values: Tensor  # [rows, columns]
    scales: Tensor | None = None  # float16 [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]
    input_scales: Tensor | None = None  # float32 [1, columns], which AWQ leaves

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.values, self.scales, self.zeros, self.input_scales) if part]

    @property
    def bits(self) -> int:
        return self.values.bits

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def columns(self) -> int:
        return self.values.shape[1]

    @property
    def groups(self) -> int:
        return self.scales.shape[1] if self.scales else 1

    def first_rows(self, count: int) -> "Matrix":
        def cut(part: Tensor) -> Tensor:
            outline = part.reshaped(count, part.shape[1])
            return replace(outline, data=part.values.reshape(-1).view(np.uint8)[: outline.nbytes])

        return Matrix(
            cut(self.values), self.scales and cut(self.scales), self.zeros and cut(self.zeros), self.input_scales
        )

    def decompress(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The chosen rows in float32."""
        values = self.values.unpacked(rows).astype(np.float32)
        grouped = values.reshape(len(values), self.groups, -1)
        if self.zeros:
            grouped -= self.zeros.unpacked(rows)[..., None]
        if self.scales:
            grouped *= self.scales.unpacked(rows).astype(np.float32)[..., None]
        return values


class Weights(Protocol):
    """A checkpoint while converting, stored IR while loading. A missing or misshapen weight is a `ModelError`."""

    def matrix(self, name: str, rows: int, columns: int) -> Matrix: ...

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A small weight that always stays in float32."""


def is_routed(name: str) -> bool:
    """Whether this weight holds routed experts."""
    return ".experts." in name


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Pack an even number of one-byte values that each fit in four bits."""
    pairs = np.ascontiguousarray(values).view(np.uint16)
    return ((pairs & 0x0F) | (pairs >> 4 & 0xF0)).astype(np.uint8)


def _nibbles(packed: np.ndarray, element: str) -> np.ndarray:
    packed = packed.view(np.int8) if element == "i4" else packed
    return np.stack([packed << 4 >> 4, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
