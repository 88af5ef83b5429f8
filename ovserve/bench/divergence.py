"""How far one model's predictions are from another's, token by token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files

import numpy as np

from ovserve.backends.native import NativeBackend
from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.cache.prefix_cache import Match
from ovserve.engine.execution.batching import build_batch
from ovserve.engine.sampler import RESCORED, best
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.errors import ModelError
from ovserve.graphs.kernels.rescoring import rescore

PASSAGE_TOKENS = 384
# Short steps make later tokens read the earlier ones from the KV cache, as in a reply.
STEP_TOKENS = 32


@dataclass(frozen=True)
class Divergence:
    tokens: int
    kl: float  # the mean, in nats
    same_top: float  # the share of tokens


def sample_texts() -> dict[str, str]:
    """Nothing is calibrated on these."""
    return {
        name: (files("ovserve.configs.texts") / f"{name}.txt").read_text("utf-8") for name in ("prose", "code", "chat")
    }


def passage_logits(backend: NativeBackend, ram: int, passages: list[list[int]]) -> Iterator[np.ndarray]:
    """What the sampler would see after each token of each passage."""
    (runner, plan), stored = backend.loader(ram).load(), backend.stored
    rescoring, embeddings = stored.manifest.rescoring_stage, stored.table("embeddings")

    def logits_of(chunk: Chunk) -> np.ndarray:
        batch = replace(build_batch([chunk]), picked=np.arange(chunk.count, dtype=np.int32))
        final, logits = runner.forward(batch, embeddings.decompress(batch.tokens))
        logits = logits[:, : stored.manifest.vocabulary.size].copy()
        for row, state in zip(logits, final, strict=True) if rescoring else ():
            candidates = best(row, RESCORED)
            row[candidates] = rescore(stored.table(str(rescoring)), candidates, state)
        return logits

    step, cache = min(STEP_TOKENS, plan.capacity.sequences), CacheManager(plan.capacity, prefix_caching=False)
    for tokens in passages:
        sequence, parts = Sequence(tokens), []
        if not cache.allocate(sequence, Match()):
            raise ModelError(f"The caches have no room for a passage of {len(tokens)} tokens.")
        while sequence.pending and cache.extend(sequence):
            parts.append(logits_of(cache.advance(sequence, min(step, sequence.pending))))
        cache.free(sequence, keep=False)
        yield np.concatenate(parts)


def divergence(expected: np.ndarray, found: np.ndarray) -> Divergence:
    total = 0.0
    for pair in zip(expected, found, strict=True):
        reference, other = (
            row - row.max() - np.log(np.exp(row - row.max()).sum()) for row in np.array(pair, np.float64)
        )
        total += (np.exp(reference) * (reference - other)).sum()
    return Divergence(len(found), total / len(found), float((expected.argmax(1) == found.argmax(1)).mean()))


def combined(parts: list[Divergence]) -> Divergence:
    tokens = sum(part.tokens for part in parts)
    return Divergence(
        tokens, sum(p.kl * p.tokens for p in parts) / tokens, sum(p.same_top * p.tokens for p in parts) / tokens
    )
