"""The memory and cores that this process may use, inside a container too."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for group in _cgroups():
        if (limit := _words(group / "memory.max")) and limit != ["max"]:
            # The group's file cache is reclaimed on demand, so only its own pages count as used.
            statistics = _words(group / "memory.stat")
            available = min(available, int(limit[0]) - int(statistics[statistics.index("anon") + 1]))
    return available


def usable_memory(limit: int | None) -> int:
    available = available_memory()
    return min(limit or available, available)


def available_cores() -> int:
    """Physical cores: the kernels fill a core's vector units from one thread."""
    cores: int = psutil.cpu_count(logical=False) or psutil.cpu_count()
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        cores = min(cores, len(process.cpu_affinity()))
    for group in _cgroups():
        if (quota := _words(group / "cpu.max")) and quota[0] != "max":
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _cgroups() -> Iterator[Path]:
    """This process's control group (version 2) and those above it."""
    for line in _words(_OWN_CGROUP):
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (_CGROUP_ROOT / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
