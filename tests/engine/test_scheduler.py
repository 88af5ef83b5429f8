import pytest

from ovserve.engine.scheduler import PREFILL_TOKENS_BESIDE_DECODES
from tests.support.scheduling import Machine, capacity


def test_a_long_prompt_never_stalls_a_stream():
    machine = Machine()
    stream = machine.start([1] * 5)
    machine.step()
    prompt = machine.start([2] * 10 * PREFILL_TOKENS_BESIDE_DECODES)
    assert [machine.step() for _ in range(10)] == [{stream: 1, prompt: PREFILL_TOKENS_BESIDE_DECODES}] * 10


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    machine = Machine()
    long = machine.start([1] * 5000)
    assert machine.step() == {long: 256}
    short, middle = machine.start([2] * 20), machine.start([3] * 1000)
    assert machine.step() == {long: 64, short: 20, middle: 172}


@pytest.mark.parametrize("prefill_partitioned", [False, True])
def test_a_step_stays_within_attentions_scratch(prefill_partitioned):
    machine = Machine(capacity(sequences=30, partitions=200, prefill_partitioned=prefill_partitioned))
    ends = {machine.start([n] * length): length + 40 for n, length in enumerate([3000] + [5] * 29)}
    sizes = []
    while ends:
        counts = machine.step()
        if prefill_partitioned or set(counts.values()) == {1}:
            assert sum(counts.values()) * -(-max(sequence.computed for sequence in counts) // 256) <= 200
        sizes.append(sum(counts.values()))
        for sequence in [sequence for sequence, end in ends.items() if len(sequence.tokens) >= end]:
            machine.scheduler.remove(sequence)
            del ends[sequence]
    assert max(sizes) == (200 if prefill_partitioned else 256)


def test_state_is_kept_at_boundaries_at_ends_and_where_prompts_were_seen_to_part():
    machine, common = Machine(), list(range(300))
    assert machine.finish(machine.start([*common, 1, 1], boundaries=(100,))) == [0]
    assert machine.finish(machine.start([*common, 1, 1, -1, 5])) == [302]
    assert machine.finish(machine.start([*common[:250], 2, 2])) == [100]
    assert machine.finish(machine.start([*common[:250], 3, 3])) == [250]
    assert machine.finish(machine.start([*common[:250], 3, 3], salt="another tenant")) == [0]


def test_without_recurrent_state_any_prefix_is_reused():
    machine = Machine(capacity(slot_bytes=0))
    assert [machine.finish(machine.start([*range(length), -5]))[0] for length in (300, 77, 300)] == [0, 77, 300]
    assert len(machine.cache.prefixes.entries) == 2


def test_a_retry_keeps_its_progress_and_an_edit_keeps_the_last_interval():
    machine, tokens = Machine(), list(range(4000))
    abandoned = machine.start(tokens)
    for _ in range(9):
        machine.step()
    machine.scheduler.remove(abandoned)
    assert machine.finish(machine.start([*tokens[:2200], 7, 7]), machine.start(tokens)) == [2048, 9 * 256]


@pytest.mark.parametrize("slot_bytes", [0, 1])
def test_requests_that_come_together_compute_their_prefix_once(slot_bytes):
    machine = Machine(capacity(slot_bytes=slot_bytes))
    assert machine.finish(*(machine.start([*range(700), n, n]) for n in range(-16, -10))) == [0] + [700] * 5
    assert machine.computed == 700 + 6 * 2


def test_a_long_prompt_in_a_small_budget_thins_its_states_and_finishes():
    machine = Machine(capacity(256, 2, blocks=900, slots=100, slot_bytes=48, budget=900 + 2 * 48))
    tokens = list(range(28_000))
    assert [machine.finish(machine.start(tokens, boundaries=(27_990,)))[0] for _ in range(2)] == [0, 27_990]


def test_drafts_that_wont_fit_leave_the_cache_alone():
    machine = Machine(capacity(slots=5))
    machine.finish(machine.start(range(100)))
    stream, entries = machine.start([7] * 5), list(machine.cache.prefixes.entries)
    machine.step()
    assert machine.step(drafts=7) == {stream: 1} and machine.cache.prefixes.entries == entries != []
    assert machine.step(drafts=3) == {stream: 4}


def test_a_blocked_request_seldom_searches_the_cache_and_starts_as_soon_as_it_can(monkeypatch):
    machine, searches = Machine(capacity(blocks=20)), []
    first, second = machine.start([1] * 400), machine.start([2] * 400)
    find = machine.cache.prefixes.find
    monkeypatch.setattr(machine.cache.prefixes, "find", lambda *arguments: searches.append(1) or find(*arguments))
    assert not any(second in machine.step() for _ in range(70)) and len(searches) < 7
    machine.scheduler.remove(first)
    assert second in machine.step()
