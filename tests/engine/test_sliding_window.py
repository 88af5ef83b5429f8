"""Sliding windows in the cache manager, and in a whole engine against transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ovserve.engine.handoff import RemoteWorkers
from ovserve.graphs.batch import BLOCK_TOKENS, blocks_for, blocks_held
from tests.support.engines import Link, complete, computed, loaded
from tests.support.families import MISTRAL, MIXED, WINDOW
from tests.support.models import random_tokens, reference_logits, top_logprobs, write_random_model
from tests.support.scheduling import Machine, capacity

CONFIGS = {"mixed": MIXED, "mistral": MISTRAL}


def test_a_long_sequence_holds_only_a_windows_blocks():
    machine = Machine(capacity(windows=(0, 128), slot_bytes=0), caching=False)
    sequence, pools, held = machine.start(range(3000)), machine.cache.pools.blocks, []
    while len(sequence.tokens) < 3100:
        machine.step()
        held.append(pools[128].used)
    assert max(held) == (128 + 256) // BLOCK_TOKENS and set(held[-90:]) == {4, 5}
    assert pools[0].used == blocks_for(3099)


def test_a_prompt_far_longer_than_the_pool_is_served():
    blocks = blocks_held(100, 10**6, 256)
    machine = Machine(capacity(windows=(100,), blocks=blocks, slot_bytes=0))
    assert machine.finish(machine.start(range(5000)), machine.start(range(1, 4000))) == [0, 0]
    assert machine.computed == 5000 + 3999


@pytest.mark.parametrize("slot_bytes", [0, 1])
@pytest.mark.parametrize("windows", [(128,), (0, 128)])
def test_the_prefix_cache_hits_wherever_a_window_was_kept(windows, slot_bytes):
    machine, common = Machine(capacity(windows=windows, slot_bytes=slot_bytes)), list(range(3000))
    assert machine.finish(machine.start([*common, 1, 1], boundaries=(700,))) == [0]
    assert machine.finish(machine.start([*common, 1, 1, -1, 5])) == [3002]
    assert machine.finish(machine.start([*common[:700], 2, 2])) == [700]
    # The blocks before token 2,500 have gone, so it goes back to an interval; but it is the last prompt that must.
    assert machine.finish(machine.start([*common[:2500], 3, 3])) == [2048]
    assert machine.finish(machine.start([*common[:2500], 4, 4])) == [2500]


def test_within_the_window_any_prefix_is_reused():
    machine = Machine(capacity(windows=(512,), slot_bytes=0))
    assert [machine.finish(machine.start([*range(length), -5]))[0] for length in (300, 77, 300)] == [0, 77, 300]


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, repository, tmp_path_factory):
    source = write_random_model(tmp_path_factory.mktemp(request.param), CONFIGS[request.param])
    return source, repository.pull(str(source), precision="fp16")


def check(model, prompt, reply):
    source, version = model
    logits = reference_logits(source, prompt + list(reply.tokens))[
        len(prompt) - 1 : -1, : version.manifest.vocabulary.size
    ]
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(top_logprobs(reply), -np.sort(-logprobs)[:, :20], atol=2e-3)


@pytest.mark.parametrize("form", ["cpu", "paged"])
def test_replies_match_past_the_window_and_from_the_prefix_cache(model, form):
    (_, version), prompt = model, random_tokens(700)
    with loaded(version, form, context_length=1024) as engine:
        first = complete(engine, prompt, max_tokens=70)
        check(model, prompt, first)
        for later, cached in (([*prompt, *first.tokens, 5, 6], 769), ([*prompt[:650], 7, 8], 650)):
            check(model, later, reply := complete(engine, later))
            assert reply.usage.cached_tokens == cached


def test_a_small_cache_serves_many_long_replies_with_drafts(model, monkeypatch):
    monkeypatch.setattr("ovserve.engine.speculation.lookup.Lookup.find", lambda _, tokens, n: (2, tokens[-1:] * n))
    monkeypatch.setattr("ovserve.engine.speculation.pacing.Pacer.lengths", lambda _, o, *__: [min(3, x[1]) for x in o])
    (_, version), prompts = model, [random_tokens(20, seed) for seed in range(4)]
    with loaded(version, context_length=256, cache_limit=1, step_tokens=16) as engine, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: complete(engine, prompt, max_tokens=200), prompts))
        status, pool = engine.engine.status(), engine.engine.cache.pools.blocks[WINDOW]
        assert status.drafted and not status.leaks and pool.size < 2 * blocks_for(220)
    for prompt, reply in zip(prompts, replies, strict=True):
        check(model, prompt, reply)


@pytest.mark.parametrize("form", ["cpu", "paged"])
def test_a_remote_prefill_sends_only_the_window(model, form):
    (_, version), base = model, random_tokens(400)
    with loaded(version) as sender, loaded(version, form, RemoteWorkers(None, link := Link(sender))) as receiver:
        for prompt in (base, [*base[:300], *random_tokens(90, 1)], base[:20]):
            check(model, prompt, complete(receiver, prompt))
        assert computed(receiver) <= 9 + 20
    windowed = [len(handoff.arrays["keys", 1]) for handoff in link.handoffs]
    assert windowed[:2] == [399 - 352, 389 - 320]
