"""Two engines in one process: one does the prefill, and the other replies."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import ovserve
from ovserve.engine.handoff import RemoteWorkers
from tests.support.engines import OPTIONS, Link, complete, computed, loaded
from tests.support.models import random_tokens, top_logprobs
from tests.support.server import eventually


@pytest.mark.parametrize(
    ("model", "sending", "receiving", "tolerance"),
    [
        ("toy_fp16", {}, {}, 2e-3),
        ("toy_fp16", {}, {"form": "paged"}, 2e-3),
        ("toy_fp16", {"form": "paged"}, {}, 2e-3),
        ("toy_fp16", {"exact": False}, {}, 0.05),
        ("toy_fp16", {}, {"exact": False}, 0.05),
        ("moe", {"speculation": False}, {}, 2e-3),
        pytest.param("smol", {}, {}, 2e-3, marks=pytest.mark.slow),
    ],
)
def test_logits_match_one_engines_and_each_token_is_computed_once(request, model, sending, receiving, tolerance):
    version = request.getfixturevalue(model)
    prompts = [random_tokens(length, length) for length in (1, 2, 32, 33, 34, 300)]
    with loaded(version) as alone:
        expected = [top_logprobs(complete(alone, tokens)) for tokens in prompts]
    with (
        loaded(version, **sending) as sender,
        loaded(version, helpers=RemoteWorkers(None, Link(sender)), **receiving) as receiver,
    ):
        np.testing.assert_allclose([top_logprobs(complete(receiver, t)) for t in prompts], expected, atol=tolerance)
        assert computed(sender) == sum(len(tokens) - 1 for tokens in prompts)
        assert 0 < computed(receiver) <= 3 * len(prompts)


def test_only_what_the_receiver_lacks_is_sent_and_short_additions_stay_with_it(toy_fp16):
    base = random_tokens(200)
    prompts = [base, [*base[:150], *random_tokens(100, 1)], [*base, 5, 6, 7]]
    with loaded(toy_fp16) as sender, loaded(toy_fp16, helpers=RemoteWorkers(None, link := Link(sender), 8)) as receiver:
        found = [top_logprobs(complete(receiver, tokens, n=3)) for tokens in prompts]
        np.testing.assert_allclose(
            found, [top_logprobs(complete(sender, t, cache_salt="s")) for t in prompts], atol=2e-3
        )
    assert [(handoff.start, handoff.end) for handoff in link.handoffs] == [(0, 199), (128, 249)]
    assert {len(array) for array in link.handoffs[1].arrays.values()} == {249 - 128, 1}


def test_replies_that_are_preempted_from_a_small_cache_ask_again(toy_fp16):
    prompts = [random_tokens(60, seed) for seed in range(6)]
    with loaded(toy_fp16) as sender, ThreadPoolExecutor(6) as pool:
        expected = list(pool.map(lambda tokens: complete(sender, tokens, max_tokens=120).tokens, prompts))
        capacity = sender.engine.cache.capacity
        small = {"context_length": 192, "cache_limit": 9 * capacity.blocks[0].each + 8 * capacity.slots.each}
        with loaded(toy_fp16, helpers=RemoteWorkers(None, link := Link(sender)), **small) as receiver:
            assert list(pool.map(lambda tokens: complete(receiver, tokens, max_tokens=120).tokens, prompts)) == expected
    assert len(link.handoffs) > len(prompts)


def test_another_models_state_is_refused(toy, toy_fp16):
    with loaded(toy) as sender, loaded(toy_fp16, helpers=RemoteWorkers(None, Link(sender), 8)) as receiver:
        with pytest.raises(ovserve.EngineError, match="has another model"):
            complete(receiver, random_tokens(40))
        assert len(complete(receiver, random_tokens(5)).tokens) == 3


def test_cancelling_stops_the_helper_and_caches_no_missing_state(toy_fp16):
    asked = []
    with loaded(toy_fp16, helpers=RemoteWorkers(None, lambda *_: asked.append(Future()) or asked[-1])) as receiver:
        generation = receiver.complete([random_tokens(100)], OPTIONS)
        cancel = receiver.engine.submit(generation._prompts[0], generation.options, 0, print)
        eventually(lambda: asked)
        cancel()
        eventually(asked[0].cancelled)
        scheduler, cache = receiver.engine.scheduler, receiver.engine.cache
        assert not (scheduler.running or cache.prefixes.entries or cache.pools.blocks[0].ref_counts)
