"""`bench`."""

import json
from argparse import Namespace
from dataclasses import asdict

from ovserve.bench.load import WORKLOADS, Result, Target, Workload, median_result
from ovserve.cli.common import print_table
from ovserve.protocols.access import read_key

_HEADINGS = ("workload", "clients", "prompt", "output", "first token", "prompt/s", "stream/s", "total/s", "worst gap")


def bench(options: Namespace) -> None:
    key = read_key(options.api_key_file)
    target, workloads = Target(options.url, options.model, key), WORKLOADS
    if options.clients or options.prompt_tokens or options.output_tokens:
        workloads = {
            "custom": Workload(options.clients or 1, options.prompt_tokens or 128, options.output_tokens or 128)
        }
    results = {
        name: median_result([target.measure(workload) for _ in range(options.rounds)])
        for name, workload in workloads.items()
    }
    if options.json:
        print(json.dumps({name: asdict(result) for name, result in results.items()}, indent=1))
    else:
        print_table([_HEADINGS, *(_row(name, result) for name, result in results.items())])


def _row(name: str, result: Result) -> tuple[str, ...]:
    counts = (f"{count:.0f}" for count in (result.clients, result.prompt_tokens, result.output_tokens))
    rates = (f"{rate:.1f}" for rate in (result.prompt_rate, result.stream_rate, result.total_rate))
    return name, *counts, f"{result.first_token_seconds:.3f} s", *rates, f"{result.longest_gap_seconds:.3f} s"
