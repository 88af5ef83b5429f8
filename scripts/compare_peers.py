"""Converts and serves one checkpoint with ovserve and its peers, and prints their figures side by side.

docs/performance.md says how to set the peers up.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from ovserve.bench.load import WORKLOADS, Result, Target, median_result
from ovserve.cli.common import print_table
from ovserve.placement.machine import available_cores

Command = list[str | Path]
HEADLINES = {"stream": "stream_rate", "prompt": "prompt_rate", "clients": "total_rate"}
START_SECONDS = 600
# The peers stay off the network, and NNCF_CI turns NNCF's telemetry off, as CI does OpenVINO's.
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "NNCF_CI": "1", "CI": "true"}


class Server:
    """Stopped while another is timed, so that its idle threads can't take a core."""

    def __init__(self, command: Command, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with log.open("w") as output:
            self.process = psutil.Popen([*map(str, command), str(port)], stdout=output, stderr=output, env=ENVIRONMENT)
        self._url, self._log = f"http://127.0.0.1:{port}", log
        self._target = Target(self._url)
        self.results: dict[str, list[Result]] = defaultdict(list)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self._url}/health"):
                return self.process.suspend()
            time.sleep(0.1)
        sys.exit(f"A server didn't start:\n{self._log.read_text()[-2000:]}")

    def measure(self, workload: str) -> None:
        self.process.resume()
        self.results[workload].append(self._target.measure(WORKLOADS[workload]))
        self.process.suspend()

    def peak_memory(self) -> float:
        """The most that was ever resident in each of its processes, mapped files included, in MiB."""
        statuses = [Path(f"/proc/{process.pid}/status").read_text().split() for process in self._processes()]
        return sum(int(status[status.index("VmHWM:") + 1]) for status in statuses) / 1024

    def _processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def timed(command: Command) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - started


def prepare(options: argparse.Namespace, work: Path) -> tuple[dict[str, Command], dict[str, float]]:
    """Each server's command, less its port, and the seconds that each conversion took."""
    ovserve: Command = [sys.executable, "-m", "ovserve"]
    seconds = {"ovserve": timed([*ovserve, "pull", options.checkpoint, "--name", "model", "--repo", work])}
    commands = {"ovserve": [*ovserve, "serve", "model", "--repo", work, "--rest-port"]}
    if options.genai_python:
        export: Command = [options.genai_python.parent / "optimum-cli", "export", "openvino", "-m", options.checkpoint]
        recipe = ["--task", options.task, "--weight-format", "int4", "--group-size", "64", "--ratio", "1.0"]
        seconds["openvino-genai"] = timed([*export, *recipe, work / "export"])
        commands["openvino-genai"] = [
            options.genai_python,
            Path(__file__).with_name("genai_server.py"),
            work / "export",
        ]
    for gguf in options.gguf:
        # A slot for each client. Its caches of prompts are off: unique prompts would only pay for them.
        slots = max(workload.clients for workload in WORKLOADS.values())
        flags = f"-t {available_cores()} -np {slots} -c {slots * 1280} --cache-ram 0 --ctx-checkpoints 0 --port"
        commands[f"llama.cpp {gguf.stem}"] = [options.llama_server, "-m", gguf, *flags.split()]
    return commands, seconds


def report(servers: dict[str, Server], conversions: dict[str, float]) -> None:
    rows = [("", *servers, "lead")]

    def add(label: str, figures: dict[str, float], *, higher_wins: bool) -> None:
        ours, peers = figures["ovserve"], [figure for name, figure in figures.items() if name != "ovserve"]
        lead = f"{ours / max(peers) if higher_wins else min(peers) / ours:.2f}x" if peers else "-"
        rows.append((label, *(f"{figures[name]:.1f}" if name in figures else "-" for name in servers), lead))

    for workload, field in HEADLINES.items():
        rates = {name: getattr(median_result(server.results[workload]), field) for name, server in servers.items()}
        add(f"{workload}, tokens/s", rates, higher_wins=True)
    add("peak memory, MiB", {name: server.peak_memory() for name, server in servers.items()}, higher_wins=False)
    add("conversion, s", conversions, higher_wins=False)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder of safetensors")
    parser.add_argument("--genai-python", type=Path, help="a Python that has optimum-intel and openvino-genai")
    parser.add_argument("--task", default="image-text-to-text", help="optimum-intel's task (default: Qwen3.5's)")
    parser.add_argument("--llama-server", default="llama-server", help="a native build of llama.cpp's server")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, in one or more quantisations")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        commands, conversions = prepare(options, Path(folder))
        servers = {}
        for name, command in commands.items():
            servers[name] = server = Server(command, Path(folder) / "server.log")
            cleanup.callback(server.process.kill)
            server.wait_until_ready()
        # The servers take turns, so that a drift in the machine's speed touches all alike.
        for _ in range(options.rounds):
            for workload in WORKLOADS:
                for name, server in servers.items():
                    server.measure(workload)
                    print(name, server.results[workload][-1], file=sys.stderr)
        report(servers, conversions)


if __name__ == "__main__":
    main()
