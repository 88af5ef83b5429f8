"""Prints each precision's KL divergence from transformers in float32, with the engine at its default settings.

It needs the `test` extra. The texts are files of Python's standard library, which nothing is calibrated on.
"""

import argparse
import inspect
import pydoc_data.topics
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ovserve import Repository
from ovserve.cli.common import print_table
from ovserve.converters.recipe import precisions
from ovserve.engine.sampler import RESCORED, best
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Batch
from ovserve.graphs.kernels.rescoring import rescore
from ovserve.placement import checks
from ovserve.placement.host import Host

TOKENS = 256
TEXTS = [pydoc_data.topics.topics[name] for name in ("exceptions", "execmodel", "objects", "types")]
TEXTS += [
    inspect.getsource(item) for item in (argparse.HelpFormatter, tempfile.SpooledTemporaryFile, Path, inspect.Signature)
]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).double().log_softmax(-1).numpy()


def engine_logits(stored: StoredModel, passages: list[list[int]]) -> np.ndarray:
    """The scores that the sampler would see."""
    segment = Host(stored, threads=2, exact=False).segment(stored.stages, checks.passage_capacity(passages[0], TOKENS))
    rescoring = stored.manifest.rescoring_stage

    def forward(batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray]:
        final, scores = segment.forward(batch, hidden)
        for row, state in zip(scores, final, strict=True) if rescoring else ():
            candidates = best(row, RESCORED)
            row[candidates] = rescore(stored.table(str(rescoring)), candidates, state)
        return (scores,)

    embeddings = stored.table("embeddings")
    return np.concatenate(
        [checks.run_passage(forward, p, embeddings.decompress(np.array(p)), TOKENS) for p in passages]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().source
    tokenizer = AutoTokenizer.from_pretrained(source)
    passages = [tokenizer(text).input_ids[:TOKENS] for text in TEXTS]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.tensor(passages)).logits
    expected = log_softmax(logits.flatten(0, 1).numpy())

    rows = [("precision", "KL divergence", "same top token")]
    with tempfile.TemporaryDirectory() as repo:
        for precision in precisions():
            folder = Repository(repo).pull(source, precision=precision).folder
            found = log_softmax(engine_logits(StoredModel(folder), passages))
            divergence = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
            rows.append((precision, f"{divergence:.2g}", f"{(found.argmax(1) == expected.argmax(1)).mean():.1%}"))
    print_table(rows)


if __name__ == "__main__":
    main()
