"""A scheduler with caches that show a wrong reuse."""

from ovserve.engine.scheduler import Scheduler
from ovserve.engine.sequence import Sequence
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity

ROOMY = Capacity(step_tokens=256, sequences=4, blocks=2000, rows=40, block_bytes=1, row_bytes=1, budget=10**6)


class Machine:
    """Caches that hold the very prefix each entry was computed from, so that a wrong reuse shows."""

    def __init__(self, capacity=ROOMY, caching=True, local_tokens=None):
        self.capacity, self.scheduler = capacity, Scheduler(capacity, caching=caching, local_tokens=local_tokens)
        self.slots, self.rows, self.computed = {}, {ZERO_ROW: ()}, 0

    def start(self, tokens, **fields):
        self.scheduler.add(sequence := Sequence(list(tokens), **fields))
        return sequence

    def step(self, drafts=0, standing=0):
        step = self.scheduler.schedule(lambda sequences: dict.fromkeys(sequences, drafts))
        for source, target in step.copies:
            self.slots[target] = list(self.slots[source])
        for store, numbers in zip((self.slots, self.rows), step.released, strict=True):
            for number in numbers:
                store.pop(number, None)
        written = [row for chunk in step.chunks for row in chunk.rows[1:]]
        assert len(set(written)) == len(written)
        assert not {chunk.rows[0] for chunk in step.chunks if chunk.rows[0] not in chunk.rows[1:]} & set(written)
        for chunk in step.chunks:
            self._compute(chunk, min(standing, chunk.drafts))
        assert sum(chunk.count for chunk in step.chunks) <= self.capacity.step_tokens
        space = self.scheduler.space
        assert (
            space.blocks.touched * self.capacity.block_bytes + space.rows.touched * self.capacity.row_bytes
            <= self.capacity.budget
        )
        return {chunk.sequence: chunk.count for chunk in step.chunks}

    def finish(self, *sequences):
        """Each gets one token."""
        for _ in range(1000):
            for sequence in self.step():
                if sequence.pending and sequence.tokens[-1] == -1:
                    self.scheduler.remove(sequence)
            if not any(sequence in (*self.scheduler.running, *self.scheduler.waiting) for sequence in sequences):
                return [sequence.cached for sequence in sequences]
        raise AssertionError("no progress")

    def hand_off(self, sequence):
        start, row = sequence.computed, self.scheduler.receive(sequence)
        self._write_keys(sequence, sequence.tokens[:-1], start)
        self.rows[row] = (sequence.salt, *sequence.tokens[:-1])

    def _compute(self, chunk, standing):
        sequence, state = chunk.sequence, chunk.rows[0]
        sequence.drafts = [-1] * standing + [-2] * (chunk.drafts - standing)
        prefix = (sequence.salt, *sequence.tokens[: chunk.start], *chunk.tokens)
        if self.capacity.row_bytes:
            assert self.rows[state] == (prefix[: chunk.start + 1] if chunk.start else ())
            ends = [n for n in range(chunk.start + 1, chunk.end) if chunk.interval and n % chunk.interval == 0]
            for row, end in zip(chunk.rows[1:], [*ends, chunk.end], strict=True):
                self.rows[row] = prefix[: end + 1]
        self._write_keys(sequence, prefix[1:], chunk.start)
        self.computed += chunk.count
        if chunk.completes:
            sequence.tokens += [-1] * (1 + standing)
        if chunk.drafts:
            self.scheduler.settle(chunk, standing)

    def _write_keys(self, sequence, tokens, start):
        running = 0
        for position, token in enumerate(tokens):
            slots = self.slots.setdefault(sequence.blocks[position // BLOCK_TOKENS], [None] * BLOCK_TOKENS)
            running = hash((running, sequence.salt, token))
            if position >= start:
                slots[position % BLOCK_TOKENS] = running
            assert slots[position % BLOCK_TOKENS] == running
