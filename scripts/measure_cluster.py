"""What a hand-off costs, and how far a long prompt disturbs a stream with and without prefill workers.

Every replica gets cores of its own, as it would on a machine of its own, so this needs at least two. Linux only.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ovserve.cli.common import print_table
from peers import OVSERVE, Server

ROLES = {"aggregated": ("combined",), "P/D": ("decode", "prefill")}
PROMPT_TOKENS, LONG_TOKENS, STREAM_TOKENS = 1024, 2048, 200
CORES = sorted(os.sched_getaffinity(0))
HALF = len(CORES) // 2


@contextmanager
def serving(model: str, topology: str, work: Path) -> Iterator[str]:
    """Both topologies have two replicas."""
    fields = f"replicas = {2 // len(ROLES[topology])}\nthreads = {HALF}\nspeculation = false\n"
    roles = "".join(f"[{role}]\n{fields}" for role in ROLES[topology])
    # So that a prompt which comes again is handed off again.
    roles = roles.replace("[decode]", "[decode]\nprefix_cache = false")
    (work / "cluster.toml").write_text(f'model = {json.dumps(model)}\ntopology = "{topology}"\n{roles}')
    server = Server([*OVSERVE, "cluster", work / "cluster.toml", "--no-grpc", "--rest-port"], work / "log")
    try:
        server.wait_until_ready()
        server.process.resume()
        replicas = [p for p in server.process.children(recursive=True) if "ServeReplica" in " ".join(p.cmdline())]
        for replica, cores in zip(replicas, (CORES[:HALF], CORES[HALF:]), strict=True):
            for thread in replica.threads():
                os.sched_setaffinity(thread.id, cores)
        yield server.url
    finally:
        server.process.terminate()
        psutil.wait_procs([server.process])


def arrivals(url: str, prompt_tokens: int, max_tokens: int, seed: int | None = None) -> list[float]:
    """Seconds from the request to each token."""
    body: dict[str, Any] = {"prompt": np.random.default_rng(seed).integers(1000, 30_000, prompt_tokens).tolist()}
    body |= {"max_tokens": max_tokens, "ignore_eos": True, "stream": True, "logprobs": 0}
    begun = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        return [time.perf_counter() - begun for line in response if b'"token_logprobs":[-' in line]


def gap(url: str, *, disturbed: bool) -> float:
    """The 99th percentile of the time between the tokens of two streams."""
    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(arrivals, url, 16, STREAM_TOKENS) for _ in range(2)]
        if disturbed:
            time.sleep(2)
            pool.submit(arrivals, url, LONG_TOKENS, 1).result()
        return float(np.percentile([b - a for stream in streams for a, b in pairwise(stream.result())], 99))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `ovserve serve`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows: list[tuple[str, ...]] = [
        ("milliseconds", f"first token of {PROMPT_TOKENS}", "again", "p99 gap", f"with a prompt of {LONG_TOKENS}")
    ]
    with tempfile.TemporaryDirectory() as folder:
        for topology in ROLES:
            with serving(options.model, topology, Path(folder)) as url:
                # Replicas take turns, so the third sending is the one that finds the first's cache.
                sendings = [
                    [arrivals(url, PROMPT_TOKENS, 1, seed)[0] for _ in range(3)] for seed in range(options.rounds)
                ]
                first, _, again = map(statistics.median, zip(*sendings, strict=True))
                seconds = first, again, gap(url, disturbed=False), gap(url, disturbed=True)
                rows.append((topology, *(f"{value * 1000:.0f}" for value in seconds)))
    print_table(rows)


if __name__ == "__main__":
    main()
