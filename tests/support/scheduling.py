"""A scheduler with caches that show a wrong reuse."""

from collections import defaultdict
from functools import partial

from ovserve.engine import kv_connector
from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.scheduler import Scheduler
from ovserve.engine.sequence import Sequence
from ovserve.engine.speculation.verification import settle, with_drafts
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_SLOT, Capacity, PoolSize


def capacity(step_tokens=256, sequences=4, blocks=2000, slots=40, slot_bytes=1, budget=10**6, windows=(0,), **more):
    """A block takes one byte."""
    pools = dict.fromkeys(windows, PoolSize(blocks, 1))
    return Capacity(step_tokens, sequences, pools, PoolSize(slots, slot_bytes), budget, **more)


class Machine:
    """Caches that hold the very prefix each entry was computed from, so that a wrong reuse shows."""

    def __init__(self, sizes=None, caching=True, local_tokens=None):
        self.capacity = sizes or capacity()
        self.cache = CacheManager(self.capacity, prefix_caching=caching)
        is_remote = None if local_tokens is None else partial(kv_connector.is_remote, local_tokens)
        self.scheduler = Scheduler(self.cache, is_remote)
        self.blocks = {window: defaultdict(lambda: [None] * BLOCK_TOKENS) for window in self.capacity.blocks}
        self.slots, self.computed = {ZERO_SLOT: ()}, 0

    def start(self, tokens, **fields):
        self.scheduler.add(sequence := Sequence(list(tokens), **fields))
        return sequence

    def step(self, drafts=0, accepted=0):
        chunks = with_drafts(self.cache, self.scheduler.schedule(), lambda decoding: dict.fromkeys(decoding, drafts))
        ops = self.cache.commit()
        for window, blocks in self.blocks.items():
            for source, target in ops.copies.get(window, ()):
                blocks[target] = list(blocks[source])
            for number in ops.released_blocks.get(window, ()):
                blocks.pop(number, None)
        for number in ops.released_slots:
            self.slots.pop(number, None)
        written = [slot for chunk in chunks for slot in chunk.slots[1:]]
        assert len(set(written)) == len(written)
        assert not {chunk.slots[0] for chunk in chunks if chunk.slots[0] not in chunk.slots[1:]} & set(written)
        for chunk in chunks:
            self._compute(chunk, min(accepted, chunk.drafts))
        assert sum(chunk.count for chunk in chunks) <= self.capacity.step_tokens
        assert self.cache.pools.touched_bytes <= self.capacity.budget
        return {chunk.sequence: chunk.count for chunk in chunks}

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
        start, slot, tokens = sequence.computed, kv_connector.resume(self.cache, sequence), sequence.tokens[:-1]
        for window, table in sequence.tables.items():
            self._attend(sequence, window, tokens, table.first * BLOCK_TOKENS if window else start, len(tokens))
        self.slots[slot] = (sequence.salt, *tokens)

    def _compute(self, chunk, accepted):
        sequence, state = chunk.sequence, chunk.slots[0]
        sequence.drafts = [-1] * accepted + [-2] * (chunk.drafts - accepted)
        prefix = (sequence.salt, *sequence.tokens[: chunk.start], *chunk.tokens)
        if self.capacity.recurrent:
            assert self.slots[state] == (prefix[: chunk.start + 1] if chunk.start else ())
            ends = [n for n in range(chunk.start + 1, chunk.end) if chunk.interval and n % chunk.interval == 0]
            for slot, end in zip(chunk.slots[1:], [*ends, chunk.end], strict=True):
                self.slots[slot] = prefix[: end + 1]
        for window in self.blocks:
            self._attend(sequence, window, prefix[1:], chunk.start, chunk.start)
        self.computed += chunk.count
        if chunk.completes:
            sequence.tokens += [-1] * (1 + accepted)
        if chunk.drafts:
            settle(self.cache, chunk, accepted)

    def _attend(self, sequence, window, tokens, start, query):
        """Writes the keys from `start` on, and checks those that the token at `query` and its followers see."""
        running, table = 0, sequence.tables[window]
        for position, token in enumerate(tokens):
            running = hash((running, sequence.salt, token))
            if position >= start or not window or position > query - window:
                assert position // BLOCK_TOKENS >= table.first
                keys = self.blocks[window][table.blocks[position // BLOCK_TOKENS - table.first]]
                if position >= start:
                    keys[position % BLOCK_TOKENS] = running
                assert keys[position % BLOCK_TOKENS] == running
