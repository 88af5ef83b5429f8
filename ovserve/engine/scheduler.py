"""Decides which tokens each step computes, and who owns which blocks and rows. It sees no tensors."""

import heapq
from collections import deque
from dataclasses import dataclass, field

from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity

# While others are decoding, prompts advance in chunks this small, which bounds the gap between their tokens.
PROMPT_TOKENS_BESIDE_STREAMS = 64


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0  # tokens whose keys, values and state are in the caches
    blocks: list[int] = field(default_factory=list)
    row: int = ZERO_ROW

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def completes(self) -> bool:
        """Whether it reaches the last token, so that the next can be sampled."""
        return self.end == len(self.sequence.tokens)


class Pool:
    """Hands out the lowest free numbers, so that memory is touched only up to the peak in use."""

    def __init__(self, numbers: range) -> None:
        self._unused = numbers
        self._returned: list[int] = []

    def __len__(self) -> int:
        return len(self._unused) + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        number, self._unused = self._unused[0], self._unused[1:]
        return number

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)


class Scheduler:
    """Every sequence must fit in the cache alone."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.blocks = Pool(range(capacity.blocks))
        self.rows = Pool(range(ZERO_ROW + 1, capacity.rows))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It counts as computed from here on."""
        self._grow()
        self._admit()
        chunks = [Chunk(sequence, sequence.computed, 1) for sequence in self.running if sequence.pending == 1]
        budget = self._capacity.step_tokens - len(chunks)
        chunks += self._share(min(budget, PROMPT_TOKENS_BESIDE_STREAMS) if chunks else budget)
        for chunk in chunks:
            chunk.sequence.computed = chunk.end
        return chunks

    def _grow(self) -> None:
        """When blocks run out, the youngest sequence gives up its own and is computed again later."""
        for sequence in self.running:
            while sequence.row != ZERO_ROW and self._missing_blocks(sequence):
                if self.blocks:
                    sequence.blocks.append(self.blocks.take())
                else:
                    self.waiting.appendleft(youngest := self.running[-1])
                    self._evict(youngest)

    def _admit(self) -> None:
        # A spare block for each running sequence keeps a newcomer from being evicted at once.
        while (
            self.waiting and self.rows and self._missing_blocks(self.waiting[0]) + len(self.running) <= len(self.blocks)
        ):
            sequence = self.waiting.popleft()
            sequence.row = self.rows.take()
            sequence.blocks = [self.blocks.take() for _ in range(self._missing_blocks(sequence))]
            self.running.append(sequence)

    def _share(self, budget: int) -> list[Chunk]:
        """Shortest prompts first, so that none waits behind a long one. The oldest is sure of a quarter."""
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        counts = dict.fromkeys(prompts, 0)
        claims = [(oldest, budget // 4) for oldest in prompts[:1]]
        claims += [(sequence, budget) for sequence in sorted(prompts, key=lambda sequence: sequence.pending)]
        for sequence, most in claims:
            granted = min(most, budget, sequence.pending - counts[sequence])
            counts[sequence] += granted
            budget -= granted
        return [Chunk(sequence, sequence.computed, count) for sequence, count in counts.items() if count]

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        for block in sequence.blocks:
            self.blocks.give_back(block)
        self.rows.give_back(sequence.row)
        sequence.computed, sequence.blocks, sequence.row = 0, [], ZERO_ROW

    @staticmethod
    def _missing_blocks(sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens)) - len(sequence.blocks)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
