from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovserve.engine.scheduler import PROMPT_TOKENS_BESIDE_STREAMS, Scheduler
from ovserve.engine.sequence import Sequence
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity

ROOMY = Capacity(step_tokens=256, sequences=4, blocks=2000, rows=40, block_bytes=1, row_bytes=1, budget=10**6)


class Machine:
    """Caches that hold the very prefix each entry was computed from, so that a wrong reuse shows."""

    def __init__(self, capacity=ROOMY, caching=True):
        self.capacity, self.scheduler = capacity, Scheduler(capacity, caching=caching)
        self.slots, self.rows, self.computed = {}, {ZERO_ROW: ()}, 0

    def start(self, tokens, **fields):
        self.scheduler.add(sequence := Sequence(list(tokens), **fields))
        return sequence

    def step(self):
        step = self.scheduler.schedule()
        for source, target in step.copies:
            self.slots[target] = list(self.slots[source])
        for store, numbers in zip((self.slots, self.rows), step.released, strict=True):
            for number in numbers:
                store.pop(number, None)
        written = [row for chunk in step.chunks for row in chunk.rows[1:]]
        assert len(set(written)) == len(written)
        assert not {chunk.rows[0] for chunk in step.chunks if chunk.rows[0] not in chunk.rows[1:]} & set(written)
        for chunk in step.chunks:
            self._compute(chunk)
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

    def _compute(self, chunk):
        sequence, state = chunk.sequence, chunk.rows[0]
        prefix = (sequence.salt, *sequence.tokens[: chunk.end])
        if self.capacity.row_bytes:
            assert self.rows[state] == (prefix[: chunk.start + 1] if chunk.start else ())
            ends = [n for n in range(chunk.start + 1, chunk.end) if chunk.interval and n % chunk.interval == 0]
            for row, end in zip(chunk.rows[1:], [*ends, chunk.end], strict=True):
                self.rows[row] = prefix[: end + 1]
        running = 0
        for position, token in enumerate(prefix[1:]):
            slots = self.slots.setdefault(sequence.blocks[position // BLOCK_TOKENS], [None] * BLOCK_TOKENS)
            running = hash((running, sequence.salt, token))
            if position >= chunk.start:
                slots[position % BLOCK_TOKENS] = running
            assert slots[position % BLOCK_TOKENS] == running
        self.computed += chunk.count
        if chunk.completes:
            sequence.tokens.append(-1)


def test_a_long_prompt_never_stalls_a_stream():
    machine = Machine()
    stream = machine.start([1] * 5)
    machine.step()
    prompt = machine.start([2] * 10 * PROMPT_TOKENS_BESIDE_STREAMS)
    assert [machine.step() for _ in range(10)] == [{stream: 1, prompt: PROMPT_TOKENS_BESIDE_STREAMS}] * 10


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    machine = Machine()
    long = machine.start([1] * 5000)
    assert machine.step() == {long: 256}
    short, middle = machine.start([2] * 20), machine.start([3] * 1000)
    assert machine.step() == {long: 64, short: 20, middle: 172}


def test_state_is_kept_at_boundaries_at_ends_and_where_prompts_were_seen_to_part():
    machine, common = Machine(), list(range(300))
    assert machine.finish(machine.start([*common, 1, 1], boundaries=(100,))) == [0]
    assert machine.finish(machine.start([*common, 1, 1, -1, 5])) == [302]
    assert machine.finish(machine.start([*common[:250], 2, 2])) == [100]
    assert machine.finish(machine.start([*common[:250], 3, 3])) == [250]
    assert machine.finish(machine.start([*common[:250], 3, 3], salt="another tenant")) == [0]


def test_without_recurrent_state_any_prefix_is_reused():
    machine = Machine(replace(ROOMY, row_bytes=0))
    assert [machine.finish(machine.start([*range(length), -5]))[0] for length in (300, 77, 300)] == [0, 77, 300]
    assert len(machine.scheduler.cache.entries) == 2


def test_a_retry_keeps_its_progress_and_an_edit_keeps_the_last_interval():
    machine, tokens = Machine(), list(range(4000))
    abandoned = machine.start(tokens)
    for _ in range(9):
        machine.step()
    machine.scheduler.remove(abandoned)
    assert machine.finish(machine.start([*tokens[:2200], 7, 7]), machine.start(tokens)) == [2048, 9 * 256]


@pytest.mark.parametrize("row_bytes", [0, 1])
def test_requests_that_come_together_compute_their_prefix_once(row_bytes):
    machine = Machine(replace(ROOMY, row_bytes=row_bytes))
    assert machine.finish(*(machine.start([*range(700), n, n]) for n in range(-16, -10))) == [0] + [700] * 5
    assert machine.computed == 700 + 6 * 2


def test_a_long_prompt_in_a_small_budget_thins_its_states_and_finishes():
    machine = Machine(Capacity(256, 2, blocks=900, rows=100, block_bytes=1, row_bytes=48, budget=900 + 2 * 48))
    tokens = list(range(28_000))
    assert [machine.finish(machine.start(tokens, boundaries=(27_990,)))[0] for _ in range(2)] == [0, 27_990]


REQUEST = st.tuples(st.integers(0, 100), st.integers(1, 40), st.integers(0, 2), st.integers(1, 50), st.integers(0, 30))


@settings(deadline=None, max_examples=300)
@given(st.lists(REQUEST, min_size=1, max_size=12), st.sampled_from([0, 2]), st.integers(0, 8), st.booleans())
def test_reuse_is_right_everything_finishes_and_nothing_leaks_when_memory_is_short(requests, row_bytes, slack, caching):
    machine = Machine(Capacity(35, 3, 9, 6, 1, row_bytes, budget=6 + row_bytes + slack), caching)
    scheduler, live = machine.scheduler, {}
    for number in range(5000):
        for shared, own, kind, reply, arrival in requests:
            if arrival == number:
                sequence = machine.start([*range(shared), *[1000 + kind] * own], boundaries=(shared // 2, shared))
                live[sequence] = (shared + own + reply, arrival + 7 if reply % 4 == 0 else None)
        assert bool(machine.step()) == bool(live)
        for sequence, (length, cancelled) in list(live.items()):
            if len(sequence.tokens) == length or number == cancelled:
                scheduler.remove(sequence)
                del live[sequence]
        if number > 30 and not live:
            break
    assert not live
    while scheduler.cache.evict():
        pass
    assert not scheduler.space.blocks.holders and not scheduler.space.rows.holders
