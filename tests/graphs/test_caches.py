"""The contract for KV blocks and slots of state, which every device's form must keep."""

import numpy as np
import pytest

from ovserve.engine.sequence import Sequence
from tests.support.forms import Driver, cut, max_error, stored_logits
from tests.support.models import random_tokens

TOLERANCE = 1e-2


@pytest.fixture(params=["cpu", "paged"])
def driver(request, toy_fp16):
    return Driver(toy_fp16.folder, request.param)


def test_a_batch_matches_each_sequence_alone(driver, toy_fp16):
    prompts = [random_tokens(length, seed=length) for length in (3, 33, 64, 140)]
    sequences = [driver.sequence(prompt) for prompt in prompts]
    logits = {sequence: [] for sequence in sequences}
    sizes = np.random.default_rng(0)
    while active := [sequence for sequence in sequences if sequence.pending]:
        work = [(sequence, min(sequence.pending, int(sizes.choice([1, 1, 7, 40])))) for sequence in active]
        for sequence, found in zip(active, driver.step(*work), strict=True):
            logits[sequence].append(found)
    for sequence, pieces in logits.items():
        assert max_error(np.concatenate(pieces), stored_logits(toy_fp16.folder, [sequence.tokens])) < TOLERANCE


def test_a_reused_slot_and_blocks_carry_nothing_over(driver, toy_fp16):
    first = driver.sequence(random_tokens(90, seed=1))
    driver.step((first, 90))
    second = Sequence(random_tokens(20, seed=2), 0, first.tables, first.slot)
    expected = stored_logits(toy_fp16.folder, [second.tokens])
    assert max_error(driver.step((second, 20))[0], expected) < TOLERANCE
    # Reading the old slot instead of the zero slot does change the logits, so the check above can fail.
    second.computed = 0
    assert max_error(driver.step((second, 20), slots=[first.slot, first.slot])[0], expected) > 0.1


def test_state_saved_at_intervals_resumes_and_forks(driver, toy_fp16):
    tokens = random_tokens(14)
    expected = stored_logits(toy_fp16.folder, [tokens])
    sequence = driver.sequence(tokens)
    driver.step((sequence, 2))
    driver.step((sequence, 7), slots=[sequence.slot, 5, 6, 7], slot_begins=[0, 4], intervals=[4])
    # Each saved slot is read twice, which shows that a fork leaves it as it was.
    for length, slot in [(9, 7), (8, 6), (4, 5), (2, sequence.slot)] * 2:
        sequence.computed = length
        assert max_error(driver.step((sequence, 14 - length), slots=[slot, 9])[0], expected[length:]) < TOLERANCE


@pytest.mark.parametrize("threads", [1, 7])
def test_the_number_of_threads_changes_nothing(toy_fp16, threads):
    """With many threads, attention also splits the keys."""
    pieces = cut(random_tokens(620), 1, 300, 600, 601, 602)
    logits = Driver(toy_fp16.folder, "cpu", threads=threads).logits(pieces)
    assert max_error(logits, stored_logits(toy_fp16.folder, pieces)) < TOLERANCE
