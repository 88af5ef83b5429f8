import asyncio
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ovserve
from ovserve.common.events import Prompt
from ovserve.common.request import SamplingParams
from tests.support.forms import Driver
from tests.support.models import DIRECT, user

RANDOM = {"messages": "Say something random", "chat_template_kwargs": {"enable_thinking": False}}


def wait_until_idle(llm):
    scheduler, deadline = llm._model.engine.scheduler, time.monotonic() + 30
    while scheduler.running or scheduler.waiting:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_thinking_is_apart_from_the_answer(llm):
    reply = llm.chat(user("What is 37 + 45?"), temperature=0)
    assert (reply.reasoning, reply.text) == ("Ones: 7 + 5 = 12. Tens: 3 + 4 + 1 = 8.", "The sum is 82.")
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens == len(reply.tokens)


def test_a_stream_never_splits_a_character(llm):
    pieces = [delta.text for delta in llm.stream("Repeat: café 你好 🎉", **DIRECT)]
    assert "".join(pieces) == "café 你好 🎉"
    assert len(pieces) > 3


def test_stop_strings_end_the_answer_but_not_the_thinking(llm):
    reply = llm.chat("What is 37 + 45?", temperature=0, stop=["Tens", " is 8"])
    assert (reply.text, reply.finish_reason) == ("The sum", "stop")
    assert "Tens" in reply.reasoning


def test_both_end_tokens_stop_unless_ignored(llm):
    for token in (2022, 2024):
        assert llm.chat("Hi", logit_bias={token: 100}, **DIRECT).tokens == [token]
        ignored = llm.chat("Hi", logit_bias={token: 100}, ignore_eos=True, max_tokens=3, **DIRECT)
        assert (ignored.tokens, ignored.text, ignored.finish_reason) == ([token] * 3, "", "length")


def test_padding_ids_are_never_sampled(llm):
    """64 of the model's 2,112 rows are padding, so an even draw would hit about 60 of them."""
    reply = llm.complete("Hi", temperature=100, top_k=0, top_p=1, n=20, max_tokens=100, ignore_eos=True, seed=0)
    assert 2030 < max(token for choice in reply.choices for token in choice.tokens) < 2048


def test_seeds_repeat_and_choices_differ(llm):
    first, again, other = ([c.text for c in llm.chat(**RANDOM, seed=seed, n=4).choices] for seed in (-1, -1, 2))
    assert first == again
    assert len({*first, *other}) == 8


def test_sampling_defaults_come_from_the_model(llm):
    options = llm._chat("Hi", {"temperature": 0.5, "top_p": None}).options
    assert (options.temperature, options.top_k, options.top_p) == (0.5, 20, 0.95)


def test_a_model_without_sampling_settings_gets_narrow_ones(repository, smol):
    with ovserve.LLM(smol.name, repository.root) as llm:
        options = llm._chat("Hi", {"top_p": 1}).options
    assert (options.temperature, options.top_k, options.top_p) == (0.7, 20, 1)


def test_the_head_is_rescored_after_biases(repository, toy):
    """A token that only a bias brings to the top gets its 8-bit score too."""
    prompt, unlikely = [2023, 277, 198], 1234
    with ovserve.LLM("toy", repository.root, exact=True) as llm:
        chosen = llm.complete(prompt, logit_bias={unlikely: 100}, logprobs=1, max_tokens=1).logprobs[0]
    best = chosen.alternatives[0]
    driver = Driver(toy.folder, "cpu")
    coarse = driver.logits([prompt])[-1]
    fine = driver.embeddings.decompress() @ driver.final[-1]
    assert chosen.token == unlikely
    assert (coarse > coarse[unlikely]).sum() > 256
    assert chosen.logprob - best.logprob == pytest.approx(fine[unlikely] - fine[best.token], abs=1e-3)
    assert chosen.logprob - best.logprob != pytest.approx(coarse[unlikely] - coarse[best.token], abs=1e-3)


def test_threads_share_steps(llm, monkeypatch):
    runner, sizes = llm._model.engine._runner, []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda batch, x: sizes.append(len(batch.past)) or forward(batch, x))
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: llm.chat(f"Count from {n} to {n + 12}", **DIRECT).text, range(8)))
    assert replies == [", ".join(map(str, range(n, n + 13))) for n in range(8)]
    assert max(sizes) > 1


def test_cancelling_frees_a_sequence_by_the_next_step(llm):
    engine, events, cancels = llm._model.engine, [], queue.SimpleQueue()

    def deliver(event):
        events.append(event)
        cancels.get()()

    cancels.put(engine.submit(Prompt([5, 6]), SamplingParams(ignore_eos=True), 0, deliver))
    llm.complete([5], max_tokens=20, ignore_eos=True)
    assert len(events) == 1
    while engine.cache.prefixes.evict():
        pass
    assert not engine.cache.pools.blocks[0].ref_counts and not engine.cache.pools.slots.ref_counts


def test_a_dropped_stream_is_cancelled(llm):
    assert next(llm.stream("Hi", ignore_eos=True, n=3)).tokens
    wait_until_idle(llm)


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_a_failed_step_is_an_error_and_the_engine_goes_on(llm, monkeypatch, fault):
    runner = llm._model.engine._runner
    forward = runner.forward
    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", lambda batch, x: 1 / 0 if fault == "raises" else forward(batch, x * np.nan))
        with pytest.raises(ovserve.EngineError):
            llm.chat("Hi")
    assert llm.chat("Count from 1 to 3", **DIRECT).text == "1, 2, 3"


def test_replies_survive_a_cache_too_small_for_all(repository, toy):
    with ovserve.LLM("toy", repository.root, cache_limit=1_400_000) as llm:
        assert llm._model.engine.cache.pools.slots.size > 1
        options = {"ignore_eos": True, "max_tokens": llm.context_length * 2 // 3, "temperature": 0}
        alone = llm.complete([5, 6, 7], **options).tokens
        assert [choice.tokens for choice in llm.complete([5, 6, 7], n=3, **options).choices] == [alone] * 3


def test_the_context_bounds_prompt_and_reply(repository, toy):
    with ovserve.LLM("toy", repository.root, context_length=40) as llm:
        reply = llm.complete([5] * 30, ignore_eos=True, max_tokens=100)
        assert (len(reply.tokens), reply.finish_reason) == (10, "length")
        with pytest.raises(ovserve.ContextLengthError, match=r"41 tokens.*40"):
            llm.complete([5] * 41)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "TPU"}, "no device 'TPU'"),
        ({"memory_limit": "1MiB"}, r"needs \d+ MiB.*but has 1 MiB"),
        ({"context_length": 10**6}, "more than the model's 262144"),
    ],
)
def test_impossible_settings_are_refused(repository, toy, options, message):
    with pytest.raises(ovserve.ModelError, match=message):
        ovserve.LLM("toy", repository.root, **options)


@pytest.mark.parametrize("options", [{"temprature": 0}, {"temperature": float("nan")}, {"stop": object()}])
def test_bad_options_are_refused(llm, options):
    with pytest.raises(ovserve.RequestError):
        llm.chat("Hi", **options)


def test_numpy_values_are_welcome(llm):
    assert (
        len(llm.complete(np.array([5, 6]), max_tokens=np.int64(3), top_p=np.float32(0.5), ignore_eos=True).tokens) == 3
    )


def test_closing_ends_running_requests(repository, toy):
    llm = ovserve.LLM("toy", repository.root)
    stream = llm.stream("Hi", ignore_eos=True)
    next(stream)
    llm.close()
    with pytest.raises(ovserve.EngineError, match="closed"):
        list(stream)
    with pytest.raises(ovserve.EngineError, match="closed"):
        llm.chat("Hi")


def test_a_cpu_without_kernels_uses_the_paged_ops(repository, toy, monkeypatch):
    monkeypatch.setattr("ovserve.placement.devices.cpu.best_isa", lambda: None)
    with ovserve.LLM("toy", repository.root) as llm:
        assert type(llm._model.engine._runner.segments[0]).__name__ == "PagedSegment"
        assert [choice.text for choice in llm.chat("Count from 8 to 11", n=2, **DIRECT).choices] == ["8, 9, 10, 11"] * 2


def test_async_calls_batch_stream_and_cancel(repository, toy):
    async def main():
        async with ovserve.AsyncLLM("toy", repository.root) as llm:
            endless = asyncio.create_task(llm.chat("Hi", ignore_eos=True))
            replies = await asyncio.gather(*(llm.chat(f"What is {n} + 1?", **DIRECT) for n in range(5)))
            assert [reply.text for reply in replies] == [f"The sum is {n + 1}." for n in range(5)]
            assert "".join([delta.text async for delta in llm.stream("Count from 1 to 3", **DIRECT)]) == "1, 2, 3"
            endless.cancel()
            await asyncio.to_thread(wait_until_idle, llm)

    asyncio.run(main())
