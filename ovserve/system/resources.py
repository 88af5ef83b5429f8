"""This process's own memory and descriptors."""

import ctypes
import importlib
from contextlib import suppress

import psutil

from ovserve.system import posix

_MOST_DESCRIPTORS = 16_384
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def own_memory() -> int:
    """Without mapped files. It reads no table of descriptors, so it is cheap however many there are."""
    memory = psutil.Process().memory_info()
    if posix.LINUX:
        return int(memory.rss - memory.shared)
    return int(min(memory.rss, memory.vms) if posix.WINDOWS else memory.rss)


def free_promptly() -> None:
    """Left alone, glibc keeps freed blocks of up to 32 MiB for reuse, apart for each thread."""
    _tell_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
    _tell_glibc("mallopt", _M_TRIM_THRESHOLD, 4 << 20)
    _tell_glibc("mallopt", _M_ARENA_MAX, 2)


def claim_descriptors() -> int:
    """Raises the soft limit as far as is allowed and useful, and gives it. Windows has none for sockets."""
    if posix.WINDOWS:
        return _MOST_DESCRIPTORS
    resource = importlib.import_module("resource")
    soft, hard = (
        _MOST_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, _MOST_DESCRIPTORS)
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < hard:
        with suppress(ValueError, OSError):  # macOS has a lower limit that it doesn't report
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            soft = hard
    return int(soft)


def _tell_glibc(function: str, *arguments: int) -> None:
    if posix.LINUX and (call := getattr(ctypes.CDLL(None), function, None)):  # musl has neither
        call(*arguments)
