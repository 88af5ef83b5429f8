"""Arrays whose pages cost nothing until they are used."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ovserve.system import posix


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Page-aligned zeros. They take no RAM until they are written, but Windows commits them all at once."""
    return _committed(_uncommitted(shape, dtype))


class Cache(np.ndarray):
    """Blocks or slots. Each is committed when it is indexed, and must be given to `commit` before a kernel uses it."""

    _absent: np.ndarray | None = None  # by entry. A view has none, and nor does a system that needs no commits.

    @classmethod
    def reserve(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Cache":
        cache = _uncommitted(shape, dtype).view(cls)
        cache._absent = np.ones(len(cache), bool) if posix.WINDOWS else None
        return cache

    def commit(self, entries: np.ndarray | list[int] | int) -> None:
        if self._absent is not None and (absent := self._absent[entries]).any():
            for entry in np.extract(absent, entries).tolist():
                posix.commit(self.ctypes.data + entry * self.strides[0], self.strides[0])
            self._absent[entries] = False

    def __getitem__(self, entries: Any) -> Any:
        self.commit(entries)
        return np.asarray(self)[entries]

    def __setitem__(self, entries: Any, values: Any) -> None:
        self.commit(entries)
        np.asarray(self)[entries] = values


def release(array: np.ndarray, entries: list[int]) -> None:
    """Gives back the pages that lie wholly in these entries of a `Cache`, or of an array from `reserve`."""
    pages: Any = array
    while isinstance(pages, np.ndarray):
        pages = pages.base
    for entry in entries:
        start = round_up(entry * array.strides[0], mmap.PAGESIZE)
        if (length := (entry + 1) * array.strides[0] // mmap.PAGESIZE * mmap.PAGESIZE - start) > 0:
            posix.decommit(pages.obj, start, length)
            if (absent := getattr(array, "_absent", None)) is None:
                posix.commit(array.ctypes.data + start, length)
            else:
                absent[entry] = True


class Arena:
    """Hands out small arrays from large ones, so that they too lie on huge pages, which speed up streaming."""

    _CHUNK = 256 << 20
    _ALIGNMENT = 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = _uncommitted((max(size, self._CHUNK),), np.uint8, huge_pages=True)
        taken, self._free = self._free[:size], self._free[round_up(size, self._ALIGNMENT) :]
        return _committed(taken).view(dtype).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _uncommitted(shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = False) -> np.ndarray:
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    return np.frombuffer(memoryview(posix.map_zeros(size, huge_pages=huge_pages)), dtype, count).reshape(shape)


def _committed(array: np.ndarray) -> np.ndarray:
    posix.commit(array.ctypes.data, array.nbytes)
    return array
