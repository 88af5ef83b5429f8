"""A file that is mapped for reading. If it is truncated, reading it gives zeros, where it would end the process."""

import ctypes
import mmap
import weakref
from functools import cache
from pathlib import Path

import numpy as np

from ovserve.system import posix


class MappedFile(mmap.mmap):
    address: int
    lost: bool  # it reads as zeros, for good

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            pages = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        pages.address, pages.lost = np.frombuffer(pages, np.uint8).ctypes.data, False
        _mappings()[pages.address] = pages
        return pages


def lend(values: np.ndarray) -> np.ndarray:
    """Its bytes, for OpenVINO, which shares only arrays that claim to be writable. It doesn't write to them."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * values.nbytes).from_address(values.ctypes.data))


@cache
def _mappings() -> weakref.WeakValueDictionary[int, MappedFile]:
    posix.on_bus_error(_recover)
    return weakref.WeakValueDictionary()


def _recover(address: int) -> bool:
    """Whether the fault was in one of these. One that another handler has passed on comes without its address."""
    mappings = [pages for reference in _mappings().valuerefs() if (pages := reference()) is not None]
    struck = [p for p in mappings if (0 <= address - p.address < len(p) if address else p.size() < len(p))]
    for pages in struck:
        pages.lost = True
        posix.cover_with_zeros(pages.address, len(pages))
    return bool(struck)
