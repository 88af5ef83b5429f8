"""What speculation costs on a model whose drafts are noise, and what lookup gains on a real model's edits."""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ovserve import LLM
from ovserve.bench.divergence import sample_texts
from ovserve.bench.load import SAMPLING
from ovserve.bench.prompts import unique_prompt
from ovserve.cli.common import print_table
from ovserve.engine.speculation.lookup import Lookup
from ovserve.engine.speculation.pacing import AcceptanceRate, Pacer


def stream_rate(llm: LLM, prompt: str, **options: Any) -> float:
    arrivals = [time.perf_counter() for _ in llm.stream(prompt, **options)]
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def rounds_of_three(llm: LLM) -> float:
    """Rounds a second, with three MTP drafts that are all sampled from, as they are when they are accepted."""
    engine, steps = llm._model.engine, list[float]()
    compute, advance = engine._compute, engine._advance  # type: ignore[attr-defined]

    def timed(chunks: list[Any]) -> None:
        begun = time.perf_counter()
        compute(chunks)
        steps.extend([time.perf_counter() - begun] * (chunks[0].drafts == 3))

    def accepting(sequence: Any, logits: Any, hidden: Any) -> Any:
        place, event = len(sequence.tokens) - sequence.computed, advance(sequence, logits, hidden)
        sequence.drafts[place : place + 1] = sequence.tokens[-1:]
        return event

    with ExitStack() as patches:
        patches.enter_context(patch.object(Pacer, "lengths", lambda _, offers, *__: [min(3, n) for _, n, _ in offers]))
        patches.enter_context(patch.object(Lookup, "find", lambda *_: (0, [])))
        patches.enter_context(patch.object(AcceptanceRate, "observe", lambda *_, **__: None))
        patches.enter_context(patch.multiple(engine, _compute=timed, _advance=accepting))
        noise(llm)
    return 1 / statistics.mean(steps)


def noise(llm: LLM) -> float:
    return stream_rate(llm, unique_prompt(32), max_tokens=128, ignore_eos=True, **SAMPLING)


def edit(llm: LLM) -> float:
    code = sample_texts()["code"].partition("// ")[0]
    prompt = f"Rewrite this code with `fares` renamed to `prices`. Change nothing else.\n\n```python\n{code}```"
    return stream_rate(llm, prompt, max_tokens=256, temperature=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["cost", "edit"])
    parser.add_argument("model", help="as for `ovserve run`")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with LLM(options.model, speculation=False) as plain, LLM(options.model) as drafting:
        runs: dict[str, Callable[[], float]] = {"plain": lambda: edit(plain), "with lookup": lambda: edit(drafting)}
        if options.task == "cost":
            runs = {"plain": lambda: noise(plain), "drafts that never stand": lambda: noise(drafting)}
            runs["a round of three MTP drafts"] = lambda: rounds_of_three(drafting)
        rates = [[run() for run in runs.values()] for _ in range(options.rounds)]
    rows = [("", "a second", "time, in plain steps")]
    for index, name in enumerate(runs):
        rate, cost = (
            statistics.median(values) for values in zip(*((r[index], r[0] / r[index]) for r in rates), strict=True)
        )
        rows.append((name, f"{rate:.1f}", f"{cost:.2f}"))
    print_table(rows)


if __name__ == "__main__":
    main()
