"""Ends a load that hangs, or that takes too much memory, before the kernel has to choose a victim."""

import asyncio
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ovserve.errors import ModelError, UnavailableError, format_size
from ovserve.placement.machine import available_memory

_INTERVAL_SECONDS = 0.01
# Some drivers' memory shows in no process, but it can't hide from the system's own count.
_RESERVE_BYTES = 192 << 20
_UNITS = {"": 1, "kB": 1 << 10, "KiB": 1 << 10, "MiB": 1 << 20}


async def watch_load(pid: int, limit: int, hang_seconds: float) -> ModelError | None:
    """Returns when the load must be stopped, with the reason; or with none, when the process has gone."""
    with suppress(OSError, psutil.Error):
        process, worked, working_at = psutil.Process(pid), 0.0, time.monotonic()
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if (used := held_memory(pid)) > limit:
                return ModelError(
                    f"Loading was stopped at {format_size(used)}, over the limit of {format_size(limit)}."
                )
            if (left := available_memory()) < _RESERVE_BYTES:
                return UnavailableError(
                    f"Loading was stopped, as the machine had only {format_size(left)} of memory left."
                )
            if (seconds := sum(process.cpu_times()[:2])) > worked:
                worked, working_at = seconds, time.monotonic()
            elif time.monotonic() - working_at > hang_seconds:
                return ModelError(f"Loading was stopped, as it did no work for {hang_seconds:.0f} s.")
    return None


def held_memory(pid: int, proc: Path = Path("/proc")) -> int:
    """What a process holds in RAM that the kernel can't take back: its own pages, and its GPU buffers there."""
    if not proc.is_dir():
        return int(psutil.Process(pid).memory_info().rss)
    clients = {}
    for descriptor in (proc / str(pid) / "fdinfo").iterdir():
        with suppress(OSError):  # it has been closed
            text = descriptor.read_text()
            # Several descriptors may stand for one client of the driver.
            if client := re.search(r"drm-client-id:\s*(\d+)", text):
                clients[client[1]] = _total(r"drm-total-(?:system\d*|gtt)", text)
    return _total("Rss(?:Anon|Shmem)", (proc / str(pid) / "status").read_text()) + sum(clients.values())


def _total(key: str, text: str) -> int:
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(rf"{key}:\s*(\d+) ?(kB|KiB|MiB|)", text))
