"""Prints each precision's KL divergence from transformers in float32, beside that of optimum-intel's INT4.

Each engine has its default KV cache and activations. It needs the `test` extra.
"""

import argparse
import inspect
import pydoc_data.topics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ovserve import Repository
from ovserve.backends.native import NativeBackend
from ovserve.bench.divergence import PASSAGE_TOKENS, STEP_TOKENS, combined, divergence, passage_logits, sample_texts
from ovserve.cli.common import print_table
from ovserve.common.config import EngineConfig
from ovserve.converters.recipe import precisions
from ovserve.graphs.runtime import core
from ovserve.placement.sizes import measure_stored
from ovserve.system.machine import available_memory

# Files of Python's standard library join the texts that `ovserve compare` uses. Nothing is calibrated on either.
TEXTS = [("prose", pydoc_data.topics.topics[name]) for name in ("exceptions", "execmodel", "objects", "types")]
TEXTS += [("code", inspect.getsource(item)) for item in (argparse.HelpFormatter, tempfile.SpooledTemporaryFile, Path)]
TEXTS += sample_texts().items()
KINDS = ("prose", "code", "chat")


def exported_scores(folder: Path, passages: list[list[int]]) -> Iterator[np.ndarray]:
    request = core().compile_model(folder / "openvino_model.xml", "CPU").create_infer_request()
    for tokens in passages:
        request.reset_state()
        steps = []
        for start in range(0, len(tokens), STEP_TOKENS):
            positions = np.arange(start, min(start + STEP_TOKENS, len(tokens)))[None]
            inputs = {
                "input_ids": np.array(tokens)[positions],
                "position_ids": positions,
                "beam_idx": np.zeros(1, np.int32),
            }
            steps.append(
                request.infer(inputs | {"attention_mask": np.ones((1, positions.max() + 1), int)})["logits"][0]
            )
        yield np.concatenate(steps)


def main() -> None:
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="*", default=precisions())
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.source)
    passages = [tokenizer(text).input_ids[:PASSAGE_TOKENS] for _, text in TEXTS]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
        expected = [reference(torch.tensor([tokens])).logits[0].numpy() for tokens in passages]
    rows: list[tuple[str, ...]] = [
        (f"{sum(map(len, passages))} tokens", *KINDS, "all", "same top token", "MiB read for a token")
    ]

    def add(name: str, logits: Iterable[np.ndarray], size: int) -> None:
        parts = list(map(divergence, expected, logits))
        kinds = [combined([part for part, (own, _) in zip(parts, TEXTS, strict=True) if own == kind]) for kind in KINDS]
        whole = combined(parts)
        rows.append(
            (name, *(f"{part.kl:.3g}" for part in (*kinds, whole)), f"{whole.same_top:.1%}", f"{size / 2**20:.1f}")
        )

    with tempfile.TemporaryDirectory() as repo:
        for precision in options.precisions:
            backend = NativeBackend(
                Repository(repo).pull(options.source, precision=precision).folder, EngineConfig("CPU")
            )
            size = sum(stage.dense for stage in measure_stored(backend.stored).stages)
            add(precision, passage_logits(backend, available_memory(), passages), size)
        recipe = "--task text-generation-with-past --weight-format int4 --group-size 64 --ratio 1.0"
        command = [sys.executable, "-m", "ovserve.converters.exporting", "--model", options.source, *recipe.split()]
        subprocess.run([*command, (export := Path(repo, "export"))], check=True, capture_output=True)
        add("optimum-intel int4", exported_scores(export, passages), (export / "openvino_model.bin").stat().st_size)
    print_table(rows)


if __name__ == "__main__":
    main()
