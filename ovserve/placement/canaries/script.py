"""The steps that a canary takes. The scheduler makes them, so they are of the kinds that serving makes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from ovserve.engine.cache.manager import CacheManager, CacheOps
from ovserve.engine.execution import cache_tensors
from ovserve.engine.execution.batching import build_batch
from ovserve.engine.execution.segment import Segment
from ovserve.engine.runner import Runner
from ovserve.engine.scheduler import Scheduler
from ovserve.engine.sequence import Sequence
from ovserve.engine.speculation.verification import settle, with_drafts
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, PARTITION_TOKENS, Batch, Capacity, PoolSize, blocks_for
from ovserve.graphs.specs import Layer

SHORT_PROMPT = 45
_SEQUENCES, _SLOTS, _DRAFTS = 3, 16, 3
_WINDOW = 128

Guard = Callable[[], AbstractContextManager[object]]  # entered for each step


@dataclass(frozen=True)
class Step:
    ops: CacheOps
    batch: Batch


@dataclass(frozen=True)
class Script:
    capacity: Capacity
    steps: list[Step]

    def run(self, model: Segment | Runner, inputs: list[np.ndarray], guard: Guard = nullcontext) -> list[np.ndarray]:
        """The last output of each step, from the hidden state that it is given."""
        outputs = []
        for step, hidden in zip(self.steps, inputs, strict=True):
            with guard():
                cache_tensors.apply(step.ops, model.caches)
                outputs.append(model.forward(step.batch, hidden)[-1].copy())
        return outputs


def narrowed(model: Architecture) -> Architecture:
    """A real sliding window is far longer than a script, so a canary runs the same ops with a short one."""

    def narrow(layer: Layer) -> Layer:
        spec = layer.attention
        return replace(layer, mixer=replace(spec, window=_WINDOW)) if spec and spec.window > _WINDOW else layer

    return replace(model, layers=tuple(map(narrow, model.layers)))


def full_script(text: list[int], step_tokens: int, model: Architecture) -> Script:
    tokens = cycle(text)
    # A prefix that ends inside a block, past both a full chunk and attention's first partition.
    prefix = _take(tokens, blocks_for(max(step_tokens, PARTITION_TOKENS)) * BLOCK_TOKENS + 21)
    blocks = 3 * blocks_for(len(prefix)) + 8
    pools = {layer.attention.window: PoolSize(blocks, 1) for layer in model.layers if layer.attention}
    slots = PoolSize(_SLOTS, int(any(layer.delta_net for layer in model.layers)))
    capacity = Capacity(step_tokens, min(_SEQUENCES, step_tokens), pools, slots, len(pools) * blocks + _SLOTS)
    author = _Author(capacity, tokens)

    def fork(count: int) -> Sequence:
        return Sequence(prefix + _take(tokens, count), boundaries=(len(prefix),))

    author.serve({fork(20): 2})
    author.serve({Sequence(_take(tokens, 5)): 2, Sequence(_take(tokens, 12)): 2})
    # One decodes beside the prompts of two others, then all three do, and at last one alone.
    author.serve({fork(1): 8, fork(9): 3, Sequence(_take(tokens, 3)): 3})
    author.serve({fork(2): 7}, drafts=_DRAFTS)
    return Script(capacity, author.steps)


def short_script(text: list[int], capacity: Capacity) -> Script:
    """A prompt and a few tokens more, within a capacity."""
    blocks = min([blocks_for(SHORT_PROMPT + _DRAFTS), *(pool.count for pool in capacity.blocks.values())])
    pools = {window: replace(pool, count=blocks) for window, pool in capacity.blocks.items()}
    small = replace(capacity, sequences=1, blocks=pools, slots=replace(capacity.slots, count=2))
    author = _Author(small, tokens := cycle(text))
    author.serve({Sequence(_take(tokens, min(SHORT_PROMPT, blocks * BLOCK_TOKENS - _DRAFTS))): _DRAFTS})
    return Script(small, author.steps)


class _Author:
    def __init__(self, capacity: Capacity, tokens: Iterator[int]) -> None:
        self._cache = CacheManager(capacity, prefix_caching=True)
        self._scheduler, self._tokens = Scheduler(self._cache), tokens
        self.steps: list[Step] = []

    def serve(self, replies: dict[Sequence, int], drafts: int = 0) -> None:
        """Each sequence gets a reply of that many tokens. Only the first draft of a step is accepted."""
        scheduler, ends = self._scheduler, {sequence: len(sequence.tokens) + n for sequence, n in replies.items()}
        for sequence in replies:
            scheduler.add(sequence)
        while scheduler.running or scheduler.waiting:
            chunks = with_drafts(self._cache, scheduler.schedule(), lambda decoding: dict.fromkeys(decoding, drafts))
            for chunk in chunks:
                chunk.sequence.drafts = _take(self._tokens, chunk.drafts)
            self.steps.append(Step(self._cache.commit(), build_batch(chunks)))
            for chunk in filter(lambda chunk: chunk.completes, chunks):
                sequence = chunk.sequence
                sequence.tokens += sequence.drafts[:1] + _take(self._tokens, 1)
                if chunk.drafts:
                    settle(self._cache, chunk, 1)
                if len(sequence.tokens) >= ends[sequence]:
                    scheduler.remove(sequence)


def _take(tokens: Iterator[int], count: int) -> list[int]:
    return list(islice(tokens, count))
