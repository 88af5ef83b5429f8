"""Pulls a model and loads it on the CPU, and prints the memory that each took beside the plan. Linux only."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ovserve import Repository
from ovserve.common.config import EngineConfig

NAME = "measured"


def resident(pid: int) -> tuple[int, int]:
    """Now and at the peak, in MiB, mapped files included."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index("VmRSS:") + 1]) >> 10, int(words[words.index("VmHWM:") + 1]) >> 10


def pull(source: str, repo: Path) -> str:
    started, peak = time.monotonic(), 0
    command = psutil.Popen([sys.executable, "-m", "ovserve", "pull", source, "--name", NAME, "--repo", repo])
    while command.poll() is None:
        with suppress(OSError, ValueError, psutil.Error):  # one has just ended
            # The tokenizer has a process of its own. While that lives, the two peaks so far are added.
            peak = max(peak, sum(resident(process.pid)[1] for process in (command, *command.children())))
        time.sleep(0.05)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, "ovserve pull")
    return f"Conversion: {time.monotonic() - started:.0f} s, and a peak of {peak} MiB"


def load(folder: Path) -> str:
    sys.modules["scipy"] = None  # type: ignore[assignment]  # as in a server's worker
    from ovserve.backends.native import NativeBackend
    from ovserve.system.machine import available_memory

    started = time.monotonic()
    _runner, plan = NativeBackend(folder, EngineConfig("CPU")).loader(available_memory()).load()
    (loaded, peak), ram = resident(os.getpid()), plan.memories[0]
    return (
        f"Loading: {time.monotonic() - started:.1f} s; {loaded} MiB loaded ({ram.loaded >> 20} planned), "
        f"and a peak of {peak} MiB ({ram.peak >> 20} planned)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hugging Face id or a folder")
    parser.add_argument("--repo", type=Path, required=True, help=f"gets the model, under the name '{NAME}'")
    options = parser.parse_args()
    print(pull(options.source, options.repo))
    # Each load gets a new process. The first may compile kernels, so the second is the one reported.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        reports = [pool.apply(load, [Repository(options.repo).find(NAME).folder]) for _ in range(2)]
    print(reports[-1])


if __name__ == "__main__":
    main()
