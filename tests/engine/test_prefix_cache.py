"""The cache on real models: what it spares, and that it changes nothing."""

import numpy as np
import pytest

import ovserve
from ovserve.graphs.kernels.memory import release, reserve
from tests.support.images import image_part
from tests.support.models import ALL_CASES, random_tokens, top_logprobs, user

SYSTEM = [{"role": "system", "content": "The code is 4821. " + "Answer briefly and clearly. " * 30}]
TOOLS = next(case["request"]["tools"] for case in ALL_CASES if case["id"] == "tool_parallel-0")


def logprobs(llm, tokens):
    reply = llm.complete(tokens, max_tokens=3, logprobs=20, temperature=0, ignore_eos=True)
    return reply.usage.cached_tokens, top_logprobs(reply)


@pytest.mark.parametrize(
    ("model", "form"),
    [("toy_fp16", "cpu"), ("toy_fp16", "paged"), ("moe", "cpu"), pytest.param("smol", "cpu", marks=pytest.mark.slow)],
)
def test_cached_and_uncached_logits_agree_at_block_edges_and_after_evictions(request, monkeypatch, model, form):
    if form == "paged":
        monkeypatch.setattr("ovserve.placement.devices.cpu.best_isa", lambda: None)
    folder, base = request.getfixturevalue(model).folder, random_tokens(130)
    prompts = [base[:length] for length in (32, 33, 34, 64, 65, 66, 97)]
    prompts = [tokens for prompt in prompts for tokens in (prompt, [*prompt[:-1], 5, 6, 7], prompt)]
    with ovserve.LLM(folder, exact=True, prefix_cache=False, context_length=512) as plain:
        expected = [logprobs(plain, tokens) for tokens in prompts]
    with ovserve.LLM(folder, exact=True, context_length=512) as llm:
        found = [logprobs(llm, tokens) for tokens in prompts]
        capacity = llm._model.engine.cache.capacity
    assert [cached for cached, _ in found[2::3]] == [len(tokens) - 1 for tokens in prompts[2::3]]
    assert not any(cached for cached, _ in expected)

    room = 6 * capacity.blocks[0].each + 5 * capacity.slots.each
    with ovserve.LLM(folder, exact=True, context_length=128, cache_limit=room) as llm:
        found += [logprobs(llm, tokens) for tokens in prompts]
        logprobs(llm, random_tokens(120, seed=1))
        logprobs(llm, random_tokens(120, seed=2))
        found.append(logprobs(llm, prompts[0]))
    assert found[-1][0] == 0 < found[-2][0]
    np.testing.assert_allclose([p for _, p in found], [p for _, p in (*expected, *expected, expected[0])], atol=2e-3)


def test_an_agents_turns_compute_only_what_is_new(qwen_llm):
    def turn(messages):
        reply = qwen_llm.chat(messages, tools=TOOLS, temperature=0)
        return reply, reply.usage.prompt_tokens, reply.usage.cached_tokens

    call, first_length, cached = turn(chat := [*SYSTEM, *user("What is the weather in Paris?")])
    assert (call.finish_reason, cached) == ("tool_calls", 0)
    # Within the loop the thinking is sent back, so the whole reply is reused.
    result, _, cached = turn(chat := [*chat, call.message, {"role": "tool", "content": "sunny"}])
    assert (result.text, cached) == ("Result: sunny", first_length + call.usage.completion_tokens - 1)
    # Then the template drops it, and the prompt parts from the first just before `<think>\n`.
    recall, _, cached = turn([*chat, result.message, *user("What is the code?")])
    assert (recall.text, cached) == ("The code is 4821.", first_length - 2)
    _, length, cached = turn([*SYSTEM, *user("What is the code?")])
    assert length - 20 < cached < length


def test_a_salt_keeps_tenants_apart_and_replies_share_their_prompt(llm):
    def cached(salt, **options):
        return llm.chat([*SYSTEM, *user("Hi")], max_tokens=1, cache_salt=salt, **options).usage.cached_tokens

    assert [cached(salt) > 100 for salt in "aba"] == [False, False, True]
    steps, forward = [], (runner := llm._model.engine._runner).forward
    runner.forward = lambda batch, hidden: steps.append(len(hidden)) or forward(batch, hidden)
    try:
        length = llm.chat([*SYSTEM, *user("Hi")], max_tokens=1, cache_salt="c", n=8).usage.prompt_tokens
    finally:
        del runner.forward
    assert sum(steps) == length + 7 * 2


def test_images_of_one_size_never_share_an_entry(qwen_llm):
    def look(colour):
        reply = qwen_llm.chat(
            user([image_part(colors=[colour]), {"type": "text", "text": "What is this?"}]),
            temperature=0,
            cache_salt="colours",
        )
        return reply.text, reply.usage.cached_tokens > 10

    assert [look(colour) for colour in ("red", "blue", "#fe0000", "red")] == [
        ("The image is red.", False),
        ("The image is blue.", False),
        ("The image is red.", False),
        ("The image is red.", True),
    ]


def test_releasing_an_entry_leaves_its_neighbours_whole():
    array = reserve((3, 2500), np.float32)
    array[:] = 1
    release(array, [1])
    assert (array[0].all(), array[1].all(), array[2].all()) == (True, False, True)
