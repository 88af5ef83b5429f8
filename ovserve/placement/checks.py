"""Compares the GPU with the CPU, one stage at a time so that the CPU's copy stays small."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ovserve.converters.manifest import Vocabulary
from ovserve.engine.batching import build_batch
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.space import blocks_for
from ovserve.graphs.batch import Batch, Capacity

PASSAGE = """The tide turns twice a day, about 50 minutes later each time.

```python
def next_tide(hours: float) -> float:
    return (hours + 12.42) % 24
```
潮汐是由月球的引力造成的。"""
# The two devices round differently, and may choose different experts for a token. A fault is far larger.
TOLERANCE = 0.25

Forward = Callable[[Batch, np.ndarray], tuple[np.ndarray, ...]]


def passage_tokens(folder: Path, vocabulary: Vocabulary) -> list[int]:
    from ovserve.chat.tokenizer import Tokenizer  # only a load on a GPU needs it

    return vocabulary.prompt_prefix + Tokenizer(folder, vocabulary).encode(PASSAGE)


def passage_capacity(tokens: list[int], step_tokens: int) -> Capacity:
    return Capacity(step_tokens, sequences=1, blocks=blocks_for(len(tokens)), rows=2)


def run_passage(forward: Forward, tokens: list[int], hidden: np.ndarray, step_tokens: int) -> np.ndarray:
    """The last output of `forward` for every token."""
    sequence, outputs = Sequence(tokens, 0, list(range(blocks_for(len(tokens)))), row=1), []
    for start in range(0, len(tokens), step_tokens):
        chunk = Chunk(sequence, start, min(step_tokens, len(tokens) - start))
        batch = replace(build_batch([chunk]), picked=np.arange(chunk.count, dtype=np.int32))
        outputs.append(forward(batch, hidden[chunk.start : chunk.end])[-1].copy())
    return np.concatenate(outputs)


def disagreement(found: np.ndarray, expected: np.ndarray) -> float:
    """The median over tokens of the relative error. It is infinite if anything isn't finite."""
    if not np.isfinite(found).all():
        return np.inf
    return float(np.median(np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)))
