"""Converts and serves one checkpoint with ovserve and its peers, and prints their figures side by side.

docs/performance.md says how to set the peers up.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

from ovserve.bench.load import WORKLOADS, Result, Target, median_result
from ovserve.cli.common import print_table
from ovserve.system.machine import available_cores
from peers import OVSERVE, Command, Server, started, timed

HEADLINES = {"stream": "stream_rate", "prompt": "prompt_rate", "clients": "total_rate"}
Results = dict[tuple[str, str], list[Result]]  # by server and workload


def prepare(options: argparse.Namespace, work: Path) -> tuple[dict[str, Command], dict[str, float]]:
    """Each server's command, less its port, and the seconds that each conversion took."""
    repo = options.repo or work
    pull: Command = ["pull", options.checkpoint, "--name", "model", "--if-changed", "--repo", repo]
    seconds, flags = {"ovserve": timed([*OVSERVE, *pull])}, "--no-prefix-cache --no-speculation --no-grpc --rest-port"
    commands = {"ovserve": [*OVSERVE, "serve", "model", "--repo", repo, *flags.split()]}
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


def report(servers: dict[str, Server], results: Results, conversions: dict[str, float]) -> None:
    rows = [("", *servers, "lead")]

    def add(label: str, figures: dict[str, float], *, higher_wins: bool) -> None:
        ours, peers = figures["ovserve"], [figure for name, figure in figures.items() if name != "ovserve"]
        lead = f"{ours / max(peers) if higher_wins else min(peers) / ours:.2f}x" if peers else "-"
        rows.append((label, *(f"{figures[name]:.1f}" if name in figures else "-" for name in servers), lead))

    for workload in dict.fromkeys(workload for _, workload in results):
        rates = {name: getattr(median_result(results[name, workload]), HEADLINES[workload]) for name in servers}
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
    parser.add_argument("--repo", type=Path, help="keeps ovserve's conversion, as `model`, for later runs")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        commands, conversions = prepare(options, Path(folder))
        with started(commands, Path(folder)) as servers:
            targets, results = {name: Target(server.url) for name, server in servers.items()}, defaultdict(list)
            # The servers take turns, so that a drift in the machine's speed touches all alike.
            for _, workload, name in product(range(options.rounds), options.workloads, servers):
                with servers[name].running():
                    results[name, workload].append(result := targets[name].measure(WORKLOADS[workload]))
                print(name, result, file=sys.stderr)
            report(servers, results, conversions)


if __name__ == "__main__":
    main()
