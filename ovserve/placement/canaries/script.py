"""The steps that a canary takes. The scheduler makes them, so they are of the kinds that serving makes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from ovserve.engine.batching import build_batch
from ovserve.engine.runner import Runner, Segment
from ovserve.engine.scheduler import Scheduler
from ovserve.engine.sequence import Sequence
from ovserve.engine.space import blocks_for
from ovserve.graphs.batch import BLOCK_TOKENS, PARTITION_TOKENS, Batch, Capacity

SHORT_PROMPT = 45
_SEQUENCES, _ROWS, _DRAFTS = 3, 16, 3

Guard = Callable[[], AbstractContextManager[object]]  # entered for each step


@dataclass(frozen=True)
class Step:
    copies: list[tuple[int, int]]  # of blocks, before the batch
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
                model.rearrange(step.copies, [], [])
                outputs.append(model.forward(step.batch, hidden)[-1].copy())
        return outputs


def full_script(text: list[int], step_tokens: int, *, recurrent: bool) -> Script:
    tokens = cycle(text)
    # A prefix that ends inside a block, past both a full chunk and attention's first partition.
    prefix = _take(tokens, blocks_for(max(step_tokens, PARTITION_TOKENS)) * BLOCK_TOKENS + 21)
    blocks = 3 * blocks_for(len(prefix)) + 8
    capacity = Capacity(step_tokens, min(_SEQUENCES, step_tokens), blocks, _ROWS, 1, int(recurrent), blocks + _ROWS)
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
    blocks = min(capacity.blocks, blocks_for(SHORT_PROMPT + _DRAFTS))
    author = _Author(small := replace(capacity, sequences=1, blocks=blocks, rows=2), tokens := cycle(text))
    author.serve({Sequence(_take(tokens, min(SHORT_PROMPT, blocks * BLOCK_TOKENS - _DRAFTS))): _DRAFTS})
    return Script(small, author.steps)


class _Author:
    def __init__(self, capacity: Capacity, tokens: Iterator[int]) -> None:
        self._scheduler, self._tokens = Scheduler(capacity, caching=True), tokens
        self.steps: list[Step] = []

    def serve(self, replies: dict[Sequence, int], drafts: int = 0) -> None:
        """Each sequence gets a reply of that many tokens. Only the first draft of a step stands."""
        scheduler, ends = self._scheduler, {sequence: len(sequence.tokens) + n for sequence, n in replies.items()}
        for sequence in replies:
            scheduler.add(sequence)
        while scheduler.running or scheduler.waiting:
            step = scheduler.schedule(lambda decoding: dict.fromkeys(decoding, drafts))
            for chunk in step.chunks:
                chunk.sequence.drafts = _take(self._tokens, chunk.drafts)
            self.steps.append(Step(step.copies, build_batch(step.chunks)))
            for chunk in filter(lambda chunk: chunk.completes, step.chunks):
                sequence = chunk.sequence
                sequence.tokens += sequence.drafts[:1] + _take(self._tokens, 1)
                if chunk.drafts:
                    scheduler.settle(chunk, 1)
                if len(sequence.tokens) >= ends[sequence]:
                    scheduler.remove(sequence)


def _take(tokens: Iterator[int], count: int) -> list[int]:
    return list(islice(tokens, count))
