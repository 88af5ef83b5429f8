"""Sets each hostile client on a toy server with a memory limit and 1,024 descriptors, beside short chats.

It needs Linux. It exits with 1 if the limit is passed, a short chat or a health check fails, or the log fills.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event

import psutil
from hostile import CHAT, CLIENTS, LOOPBACK, TEMPLATE, Target, looping_template

from ovserve import Repository
from ovserve.cli.common import print_table
from ovserve.common.config import parse_size
from ovserve.system.resources import claim_descriptors
from peers import OVSERVE, free_port

TOY = Path(__file__).parent.parent / "tests/data/toy"
MODEL, OTHER = "toy", "other"
DESCRIPTORS, PATIENCE_SECONDS, MOST_LOG_LINES = 1024, 30, 20


def convert_toy(repository: Path) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TOY, folder, dirs_exist_ok=True)
        Path(folder, "chat_template.jinja").write_text(TEMPLATE)
        return Repository(repository).pull(folder, MODEL).folder


def few_descriptors() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


def resident(server: psutil.Process) -> int:
    """Without mapped files, which the limit leaves out."""
    sizes = []
    for process in (server, *server.children()):
        with suppress(psutil.Error):
            sizes.append((memory := process.memory_info()).rss - memory.shared)
    return sum(sizes)


def watch(pid: int, target: Target, pipe: Connection) -> None:
    """In a process of its own, which the hostile client can't delay. Asked, it sends what it has seen."""
    server, url, done = psutil.Process(pid), f"http://{LOOPBACK}:{target.rest_port}", Event()
    question = target.chat("What is 1 + 2?", max_tokens=20, temperature=0, reasoning_effort="none")

    def chat() -> None:
        with urllib.request.urlopen(url + CHAT, question, PATIENCE_SECONDS) as response:
            assert json.load(response)["choices"][0]["message"]["content"] == "The sum is 3."

    def health() -> None:
        urllib.request.urlopen(f"{url}/health", timeout=PATIENCE_SECONDS).close()

    def slowest(ask: Callable[[], None]) -> float | str:
        seconds = [0.0]
        while len(seconds) < 2 or not done.wait(0.1):
            begun = time.monotonic()
            try:
                ask()
            except Exception as error:
                return f"{ask.__name__}: {error!r}"
            seconds.append(time.monotonic() - begun)
        return max(seconds)

    with ThreadPoolExecutor() as pool:
        asking, peak = [pool.submit(slowest, ask) for ask in (chat, health)], resident(server)
        while not pipe.poll(0.02):
            peak = max(peak, resident(server))
        done.set()
    pipe.send((peak, *(each.result() for each in asking)))


@contextmanager
def served(repository: Path, target: Target, limit: str, log: Path) -> Iterator[psutil.Popen]:
    flags = f"--rest-port {target.rest_port} --grpc-port {target.grpc_port} --memory-limit {limit} --max-queue 4"
    with log.open("w") as output:
        command = [*OVSERVE, "serve", MODEL, OTHER, "--repo", repository, *flags.split()]
        server = psutil.Popen(command, stderr=output, preexec_fn=few_descriptors)
    try:
        while "Serving" not in log.read_text():
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        yield server
        server.terminate()
        server.wait(PATIENCE_SECONDS)
    finally:
        with suppress(psutil.NoSuchProcess):
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", help="by name (default: all)")
    parser.add_argument("--memory-limit", default="1GiB", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=10, help="for a client that never ends (default: %(default)s)")
    options, faults = parser.parse_args(), list[str]()
    claim_descriptors()
    target, spawning = (
        Target(free_port(), free_port(), MODEL, options.seconds),
        multiprocessing.get_context("forkserver"),
    )
    spawning.set_forkserver_preload(["__main__"])
    rows: list[tuple[str, ...]] = [("client", "peak MiB", "slowest chat, s", "slowest health, s", "its requests")]
    with tempfile.TemporaryDirectory() as folder:
        repository, log = Path(folder, "models"), Path(folder, "log")
        shutil.copytree(convert_toy(repository), repository / OTHER / "1")
        with served(repository, target, options.memory_limit, log) as server:
            print(f"{resident(server) >> 20} MiB at rest")
            for client, allowed in CLIENTS.items():
                if options.clients and client.__name__ not in options.clients:
                    continue
                pipe, other_end = spawning.Pipe()
                spawning.Process(target=watch, args=(server.pid, target, other_end)).start()
                # A template that loops takes its own model's threads, and must take no other's.
                aimed = replace(target, model=OTHER) if client is looping_template else target
                outcomes = asyncio.run(client(aimed))
                pipe.send(None)
                peak, *waits = pipe.recv()
                found = [wait for wait in waits if isinstance(wait, str)]
                found += [f"it ended with {outcome}" for outcome in outcomes.keys() - allowed]
                found += ["the limit was passed"] * (peak > parse_size(options.memory_limit))
                faults += [f"{client.__name__}: {fault}" for fault in found]
                times = ("failed" if isinstance(wait, str) else f"{wait:.2f}" for wait in waits)
                rows.append((client.__name__, str(peak >> 20), *times, str(dict(outcomes))))
                print(*rows[-1], file=sys.stderr)
        lines = log.read_text().splitlines()
    faults += lines[:100] * (len(lines) > MOST_LOG_LINES or any(" starts again" in line for line in lines))
    print_table(rows)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
