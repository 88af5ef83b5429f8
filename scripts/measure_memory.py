"""Pulls a model and loads it in a worker, and prints the memory that each took beside the plan. Linux only."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ovserve import Repository
from ovserve.cli.common import print_table
from ovserve.engine.stored_model import StoredModel
from ovserve.placement.start import loader_for
from ovserve.settings import Settings
from ovserve.worker.client import WorkerEngine

NAME = "measured"


def status(pid: int) -> dict[str, int]:
    lines = [line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    return {line[0].rstrip(":"): int(line[1]) << 10 for line in lines if line[-1] == "kB"}


def pull_peak(source: str, repo: Path) -> int:
    """The peaks of the pull and of its tokenizer's process, added as if they came at once."""
    pull = psutil.Popen([sys.executable, "-m", "ovserve", "pull", source, "--name", NAME, "--repo", repo])
    peaks = {}
    while pull.poll() is None:
        with suppress(OSError, KeyError, psutil.Error):  # one has just ended
            for process in (pull, *pull.children()):
                peaks[process.pid] = status(process.pid)["VmHWM"]
        time.sleep(0.05)
    if pull.returncode:
        raise subprocess.CalledProcessError(pull.returncode, "ovserve pull")
    return sum(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hugging Face id or a folder")
    parser.add_argument("--repo", type=Path, required=True, help=f"gets the model, under the name '{NAME}'")
    options = parser.parse_args()

    started = time.monotonic()
    conversion = pull_peak(options.source, options.repo)
    print(f"Pulled in {time.monotonic() - started:.0f} s")
    folder, settings = Repository(options.repo).find(NAME).folder, Settings("CPU")
    ram = loader_for(StoredModel(folder), settings).planner.plan().memories[0]
    WorkerEngine(folder, settings).close()  # the first load may compile kernels
    started = time.monotonic()
    engine = WorkerEngine(folder, settings)
    print(f"Loaded in {time.monotonic() - started:.1f} s")
    worker = status(engine.process.pid)
    maps = psutil.Process(engine.process.pid).memory_maps()
    engine.close()

    # The first step has read some mapped weights, which the plan counts apart.
    mapped = sum(region.rss for region in maps if region.path.startswith(str(folder.resolve())))
    rows = [
        ("conversion peak", conversion, 0),
        ("loaded", worker["VmRSS"] - mapped, ram.loaded),
        ("mapped, after one step", mapped, 0),
        ("peak while loading", worker["VmHWM"], ram.peak),
    ]
    print_table([("MiB", "measured", "planned"), *((name, *(str(n >> 20 or "-") for n in row)) for name, *row in rows)])


if __name__ == "__main__":
    main()
