from hypothesis import given, settings
from hypothesis import strategies as st

from ovserve.engine.scheduler import PROMPT_TOKENS_BESIDE_STREAMS, Scheduler, Sequence, blocks_for
from ovserve.graphs.batch import ZERO_ROW, Capacity

ROOMY = Capacity(step_tokens=256, sequences=4, blocks=1000, rows=5)


def step(scheduler):
    chunks = scheduler.schedule()
    counts = {chunk.sequence: chunk.count for chunk in chunks}
    for chunk in chunks:
        if chunk.completes:
            chunk.sequence.tokens.append(0)
    return counts


def started(scheduler, length):
    scheduler.add(sequence := Sequence([0] * length))
    return sequence


def test_a_long_prompt_never_stalls_a_stream():
    scheduler = Scheduler(ROOMY)
    stream = started(scheduler, 5)
    step(scheduler)
    prompt = started(scheduler, 10 * PROMPT_TOKENS_BESIDE_STREAMS)
    assert [step(scheduler) for _ in range(10)] == [{stream: 1, prompt: PROMPT_TOKENS_BESIDE_STREAMS}] * 10


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    scheduler = Scheduler(ROOMY)
    long = started(scheduler, 5000)
    assert step(scheduler) == {long: 256}
    short, middle = started(scheduler, 20), started(scheduler, 1000)
    assert step(scheduler) == {long: 64, short: 20, middle: 172}


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(1, 120), st.integers(1, 72), st.booleans()), min_size=1, max_size=12))
def test_everything_finishes_and_nothing_leaks_when_blocks_are_short(requests):
    capacity = Capacity(step_tokens=35, sequences=3, blocks=6, rows=4)
    scheduler = Scheduler(capacity)
    final_lengths = {started(scheduler, prompt): prompt + reply for prompt, reply, _ in requests}
    cancelled = [sequence for sequence, (*_, cancel) in zip(final_lengths, requests, strict=True) if cancel]
    for number in range(10_000):
        if not final_lengths:
            break
        counts = step(scheduler)
        assert 0 < sum(counts.values()) <= capacity.step_tokens
        blocks = [block for sequence in scheduler.running for block in sequence.blocks]
        rows = {sequence.row for sequence in scheduler.running} - {ZERO_ROW}
        assert len(set(blocks)) == len(blocks) == capacity.blocks - len(scheduler.blocks)
        assert len(rows) == len(scheduler.running) == capacity.sequences - len(scheduler.rows)
        assert all(len(sequence.blocks) >= blocks_for(sequence.computed) for sequence in counts)
        for sequence, length in list(final_lengths.items()):
            if len(sequence.tokens) == length or (number == 7 and sequence in cancelled):
                scheduler.remove(sequence)
                del final_lengths[sequence]
    assert not final_lengths
    assert (len(scheduler.blocks), len(scheduler.rows)) == (capacity.blocks, capacity.sequences)
