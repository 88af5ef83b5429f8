"""Arrays whose pages cost nothing until they are written."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ovserve.graphs import posix


def reserve(shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = False) -> np.ndarray:
    """Page-aligned zeros. Huge pages speed up streaming, and suit arrays that fill from the start."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    return np.frombuffer(posix.map_zeros(size, huge_pages=huge_pages), dtype, count).reshape(shape)


def release(array: np.ndarray, entries: list[int]) -> None:
    """Gives back the pages that lie wholly in these entries of an array from `reserve`."""
    pages: Any = array
    while isinstance(pages, np.ndarray):
        pages = pages.base
    for entry in entries:
        start = round_up(entry * array.strides[0], mmap.PAGESIZE)
        if (length := (entry + 1) * array.strides[0] // mmap.PAGESIZE * mmap.PAGESIZE - start) > 0:
            posix.drop_pages(pages.obj, start, length)


class Arena:
    """Hands out small arrays from large ones, so that they too lie on huge pages."""

    _CHUNK = 256 << 20
    _ALIGNMENT = 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = reserve((max(size, self._CHUNK),), np.uint8, huge_pages=True)
        taken, self._free = self._free[:size], self._free[round_up(size, self._ALIGNMENT) :]
        return taken.view(dtype).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
