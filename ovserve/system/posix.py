"""Every call that Windows lacks, each with what happens there instead."""

import ctypes
import mmap
import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ovserve.errors import ModelError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

WINDOWS, LINUX = sys.platform == "win32", sys.platform == "linux"
if WINDOWS:
    from ovserve.system import windows

# The C function that gives up the rest of a thread's turn.
YIELD = "SwitchToThread" if WINDOWS else "sched_yield"
# It asks a server to drain. On Windows it is Ctrl-Break.
TERMINATION = signal.Signals["SIGBREAK" if WINDOWS else "SIGTERM"]
_MAP_FIXED, _MAP_NORESERVE, _PR_SET_PDEATHSIG, _SA_SIGINFO = 0x10, 0x4000, 1, 4


class _SignalInfo(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (("handler", _Handler), ("mask", ctypes.c_byte * 128), ("flags", ctypes.c_int), ("end", ctypes.c_void_p))


def map_zeros(size: int, *, huge_pages: bool) -> Any:
    """A buffer whose pages must be given to `commit` before they are touched."""
    if WINDOWS:
        return windows.reserve(size)
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return pages


def commit(address: int, length: int) -> None:
    """Windows counts pages against the system's limit from now, and other systems from when they are written."""
    if WINDOWS and length:
        windows.commit(address, length)


def decommit(pages: Any, start: int, length: int) -> None:
    """Gives back whole pages of a buffer from `map_zeros`."""
    if WINDOWS:
        windows.decommit(ctypes.addressof(pages) + start, length)
    else:
        pages.madvise(mmap.MADV_DONTNEED, start, length)


def drop_pages(pages: mmap.mmap, address: int) -> None:
    """Takes a mapped file out of this process's memory, until it is read again."""
    if WINDOWS:
        windows.trim(address, len(pages))
    else:
        pages.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps the freed pages that lie between live ones, until it is told not to."""
    if LINUX and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def on_bus_error(recover: Callable[[int], bool]) -> None:
    """Windows won't truncate a mapped file. A handler from `signal` would never run, as the read faults again first."""
    if not LINUX:
        return
    library, before = ctypes.CDLL(None), _SignalAction()

    def handle(number: int, info: Any, _context: int) -> None:
        faulted = info.contents.code > 0  # or else it was sent
        if not recover(info.contents.address if faulted else 0):
            library.sigaction(number, ctypes.byref(before), None)
            if not faulted:
                signal.raise_signal(number)

    action = _SignalAction(handler=_Handler(handle), flags=_SA_SIGINFO)
    leak(action)  # the kernel keeps the handler's address
    library.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(before))


def cover_with_zeros(address: int, length: int) -> None:
    """Puts read-only zeros in the place of a mapping, for `on_bus_error`."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    ctypes.CDLL(None).mmap(
        ctypes.c_void_p(address), ctypes.c_size_t(length), mmap.PROT_READ, flags, -1, ctypes.c_long()
    )


def flush(path: Path) -> None:
    """Windows can't open a folder."""
    if not WINDOWS or not path.is_dir():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def pipe_has_room(descriptor: int, size: int) -> bool:
    """Whether a write of this size is sure not to block. Windows doesn't tell."""
    return not WINDOWS and size <= select.PIPE_BUF and bool(select.select((), (descriptor,), (), 0)[1])


def change_time(descriptor: int, status: os.stat_result) -> int:
    """When the file or its attributes last changed. On Windows, `st_ctime` is when it was created."""
    return windows.change_time(descriptor) if WINDOWS else status.st_ctime_ns


def leak(value: object) -> None:
    """It is never freed, not even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def after_fork(callback: Callable[[], object]) -> None:
    """It is called in the child. Windows has no fork."""
    if not WINDOWS:
        os.register_at_fork(after_in_child=callback)


def has_loaded(library: str) -> bool:
    """Only Linux tells."""
    with suppress(OSError):
        return library.encode() in Path("/proc/self/maps").read_bytes()
    return False


def end_with_parent() -> None:
    """On Windows a `ProcessGroup` sees to that, and on macOS a process has to notice for itself."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def lower_priority(steps: int) -> None:
    """For the threads that are started from now on. Windows' lower class would starve, and it favours wakers anyway."""
    if not WINDOWS:
        with suppress(OSError):
            os.nice(steps)


class ProcessGroup:
    """A process that was started with `process_group=0`, and all that it starts."""

    def __init__(self, pid: int) -> None:
        self._leader = 0 if WINDOWS else os.getpgid(pid)
        self._job: windows.Job | None = windows.Job(pid) if WINDOWS else None

    def kill(self) -> None:
        if self._job:
            self._job.kill()
        else:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._leader, signal.SIGKILL)


def on_termination(loop: "AbstractEventLoop", callback: Callable[[], object]) -> None:
    if WINDOWS:
        signal.signal(TERMINATION, lambda *_: loop.call_soon_threadsafe(callback))
        # A busy loop's wake-ups can fill its socket, and then a signal would print a traceback, though it isn't lost.
        signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
    else:
        loop.add_signal_handler(TERMINATION, callback)


def shows_styles(stream: TextIO) -> bool:
    """Whether escape codes work in it. A Windows console has to be told to obey them."""
    return stream.isatty() and (not WINDOWS or windows.allow_escapes(stream.fileno()))


def require_cpp_runtime() -> None:
    """OpenVINO needs it, and Python for Windows comes without it."""
    if WINDOWS and not windows.has_library("msvcp140.dll"):
        raise ModelError(
            "The Microsoft Visual C++ Redistributable is missing; "
            "install it with `winget install Microsoft.VCRedist.2015+.x64`."
        )
