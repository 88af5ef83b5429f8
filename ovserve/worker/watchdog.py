"""Ends a load that hangs, or that takes too much memory, before the kernel has to choose a victim."""

import asyncio
import math
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ovserve.errors import ModelError, UnavailableError, format_size
from ovserve.system import posix
from ovserve.system.machine import available_memory

_INTERVAL_SECONDS = 0.01
# Finding a process's descendants means reading the whole table of processes.
_CHILD_SCAN_SECONDS = 0.25
# Some drivers' memory shows in no process, but it can't hide from the system's own count.
_RESERVE_BYTES = 192 << 20
_UNITS = {"": 1, "kB": 1 << 10, "KiB": 1 << 10, "MiB": 1 << 20}


async def watch_load(pid: int, limit: int, hang_seconds: float) -> ModelError | None:
    """Returns when the load must be stopped, with the reason; or with none, when the process has gone."""
    with suppress(OSError, psutil.Error):
        process, worked, working_at, counted_at = (
            psutil.Process(pid),
            set[tuple[int, float]](),
            time.monotonic(),
            -math.inf,
        )
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if time.monotonic() - counted_at > _CHILD_SCAN_SECONDS:
                descendants, counted_at = process.children(recursive=True), time.monotonic()
            used, work = held_memory(pid), {_work_of(process)}
            for descendant in descendants:
                with suppress(OSError, psutil.Error):  # it has ended
                    work.add(_work_of(descendant))
                    used += held_memory(descendant.pid)
            if used > limit:
                return ModelError(
                    f"Loading was stopped at {format_size(used)}, over the limit of {format_size(limit)}."
                )
            if (left := available_memory()) < _RESERVE_BYTES:
                return UnavailableError(
                    f"Loading was stopped, as the machine had only {format_size(left)} of memory left."
                )
            if work != worked:
                worked, working_at = work, time.monotonic()
            elif time.monotonic() - working_at > hang_seconds:
                return ModelError(f"Loading was stopped, as it did no work for {hang_seconds:.0f} s.")
    return None


def held_memory(pid: int, proc: Path = Path("/proc")) -> int:
    """What a process holds in RAM that the kernel can't take back: its own pages, and its GPU buffers there."""
    if not posix.LINUX:
        # Windows's working set includes mapped files, and its private bytes (`vms`) include pages never touched.
        memory = psutil.Process(pid).memory_info()
        return int(min(memory.rss, memory.vms) if posix.WINDOWS else memory.rss)
    clients = {}
    for descriptor in (proc / str(pid) / "fdinfo").iterdir():
        with suppress(OSError):  # it has been closed
            text = descriptor.read_text()
            # Several descriptors may stand for one client of the driver.
            if client := re.search(r"drm-client-id:\s*(\d+)", text):
                clients[client[1]] = _total(r"drm-total-(?:system\d*|gtt)", text)
    return _total("Rss(?:Anon|Shmem)", (proc / str(pid) / "status").read_text()) + sum(clients.values())


def _work_of(process: psutil.Process) -> tuple[int, float]:
    return process.pid, sum(process.cpu_times()[:2])


def _total(key: str, text: str) -> int:
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(rf"{key}:\s*(\d+) ?(kB|KiB|MiB|)", text))
