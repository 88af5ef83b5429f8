"""Every call that Windows lacks, each with what happens there instead."""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The C function that gives up the rest of a thread's turn.
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_MAP_NORESERVE, _PR_SET_PDEATHSIG = 0x4000, 1


def map_zeros(size: int, *, huge_pages: bool) -> mmap.mmap:
    """Elsewhere than on Linux the whole size may count against the system's limit at once."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return pages


def drop_pages(pages: mmap.mmap, start: int, length: int) -> None:
    """Windows keeps them until it needs the memory."""
    if hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED, start, length)


def flush(path: Path) -> None:
    """Windows can't open a folder."""
    if sys.platform != "win32" or not path.is_dir():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def end_with_parent() -> None:
    """Elsewhere than on Linux, a process has to notice that for itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def on_termination(loop: "AbstractEventLoop", callback: Callable[[], object]) -> None:
    """Windows ends a process with no warning."""
    with suppress(NotImplementedError):
        loop.add_signal_handler(signal.SIGTERM, callback)
