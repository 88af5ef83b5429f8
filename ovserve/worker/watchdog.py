"""Ends a load that takes too much memory, before the kernel has to choose a victim."""

import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from ovserve.errors import format_size
from ovserve.placement.machine import available_memory

_INTERVAL_SECONDS = 0.01
# Some drivers' memory shows in no process, but it can't hide from the system's own count.
_RESERVE_BYTES = 192 << 20
_UNITS = {"": 1, "kB": 1 << 10, "KiB": 1 << 10, "MiB": 1 << 20}


class Watchdog:
    def __init__(self, process: subprocess.Popen[bytes], limit: int) -> None:
        self._process, self._limit = process, limit
        self._done, self._thread = threading.Event(), threading.Thread(target=self._watch, name="ovserve-watchdog")
        self.verdict: str | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        with suppress(OSError, psutil.Error):  # the process has gone
            while not (self.verdict or self._done.wait(_INTERVAL_SECONDS)):
                if (used := held_memory(self._process.pid)) > self._limit:
                    self.verdict = (
                        f"Loading was stopped at {format_size(used)}, over the limit of {format_size(self._limit)}."
                    )
                elif (left := available_memory()) < _RESERVE_BYTES:
                    self.verdict = f"Loading was stopped, as the machine had only {format_size(left)} of memory left."
        if self.verdict:
            self._process.kill()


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
