from collections import Counter

import pytest

from ovserve.engine.fairness import TURN_STEPS
from tests.support.scheduling import Machine, capacity


def held(machine):
    return Counter(sequence.request for sequence in machine.scheduler.running)


@pytest.mark.parametrize("slot_bytes", [0, 1])
def test_requests_share_the_places_equally_and_lose_no_work(slot_bytes):
    machine = Machine(capacity(sequences=6, slot_bytes=slot_bytes))
    greedy = [machine.start([n] * 40, request=1) for n in range(64)]
    for _ in range(5):
        machine.step()
    assert held(machine) == {1: 6}
    others = [machine.start([-5] * 5, request=2), *(machine.start([-n] * 5, request=3) for n in range(6, 20))]
    assert others[0] in machine.step()
    assert held(machine) == {1: 3, 2: 1, 3: 2}
    for sequence in [*others, *greedy[6:]]:
        machine.scheduler.remove(sequence)
    assert machine.step() == dict.fromkeys(greedy[:6], 1)


def test_a_request_that_has_all_the_blocks_gives_some_up():
    machine = Machine(capacity(sequences=30, blocks=40))
    for n in range(30):
        machine.start([n] * 100, request=1)
    for _ in range(20):
        machine.step()
    assert machine.start([-5] * 100, request=2) in machine.step()


@pytest.mark.parametrize("caching", [False, True])
def test_endless_requests_take_turns(caching):
    machine = Machine(capacity(sequences=2), caching)
    sequences = [machine.start([n] * 20) for n in range(5)]
    steps = [set(machine.step()) for _ in range(4 * TURN_STEPS)]
    assert steps[: TURN_STEPS - 1] == [set(sequences[:2])] * (TURN_STEPS - 1)
    assert min(len(sequence.tokens) for sequence in sequences) > TURN_STEPS


def test_a_long_sequence_that_would_lose_its_blocks_has_a_longer_turn():
    machine = Machine(capacity(blocks=130))
    first, second = machine.start([1] * 2400), machine.start([2] * 2400)
    waited = next(step for step in range(2000) if second in machine.step())
    assert waited > 2 * 2400 // 4 and first in machine.scheduler.waiting


def test_sequences_that_dont_all_fit_in_a_step_all_advance():
    machine = Machine(capacity(sequences=12, step_tokens=8))
    sequences = [machine.start([n] * 3) for n in range(12)]
    for _ in range(30):
        machine.step()
    assert min(len(sequence.tokens) for sequence in sequences) > 8
