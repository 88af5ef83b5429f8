import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import ovserve
from ovserve.engine.speculation.lookup import Lookup
from ovserve.engine.speculation.pacing import AcceptanceRate, Pacer
from tests.support.models import ALL_CASES, ALL_MOE_CASES, CASES, DIRECT, copy_toy, random_tokens
from tests.support.sdks import with_images

RANDOM = "Say something random"


@pytest.fixture
def eager(monkeypatch):
    """As many drafts as are offered, whatever they cost on this machine."""
    monkeypatch.setattr(Pacer, "lengths", lambda _, offers, *__: [min(count, 3) for _, count, _ in offers])


@pytest.fixture
def mtp_only(monkeypatch):
    monkeypatch.setattr(Lookup, "find", lambda *_: (0, []))


def tally(llm):
    status = llm._model.engine.status()
    return np.array([status.drafted, status.accepted])


@pytest.mark.parametrize(("model", "cases"), [("dense", ALL_CASES), ("moe", ALL_MOE_CASES)], ids=["dense", "moe"])
def test_the_mtp_heads_first_drafts_are_accepted(qwen_toys, monkeypatch, mtp_only, model, cases):
    monkeypatch.setattr(Pacer, "lengths", lambda _, offers, *__: [min(count, 1) for _, count, _ in offers])
    with ovserve.LLM(model, qwen_toys.root) as llm:
        for case in (case for case in cases if not case["id"].startswith("video")):
            request = case["request"] | {"messages": with_images(case["request"]["messages"])}
            assert llm.chat(**request, temperature=0).tokens == case["output_ids"]
        drafted, accepted = tally(llm)
    assert drafted > 300 and accepted / drafted > 0.95


def test_a_sequences_own_rare_tokens_are_drafted(toy, monkeypatch, eager, mtp_only):
    monkeypatch.setattr("ovserve.engine.speculation.mtp.FREQUENT_TOKENS", 16)
    with ovserve.LLM(toy.folder) as llm:
        reply = llm.chat("Repeat: river stone apple window garden music 你好", **DIRECT)
        assert tally(llm)[1] > len(reply.tokens) / 3


@pytest.mark.parametrize(
    ("model", "form"),
    [("toy_fp16", "cpu"), ("toy_fp16", "paged"), ("moe", "cpu"), pytest.param("smol", "cpu", marks=pytest.mark.slow)],
)
def test_greedy_output_is_the_same_with_rejections(request, monkeypatch, eager, model, form):
    if form == "paged":
        monkeypatch.setattr("ovserve.placement.devices.cpu.best_isa", lambda: None)
    folder, options = (
        request.getfixturevalue(model).folder,
        {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 0},
    )
    prompts = [
        CASES[0]["prompt_ids"],
        *(random_tokens(9, seed) * 3 for seed in range(3)),
    ] * 2  # the second time, cached

    def replies(llm):
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda prompt: llm.complete(prompt, presence_penalty=1.0, **options), prompts))
        return [reply.tokens for reply in found], [[token.logprob for token in reply.logprobs] for reply in found]

    with ovserve.LLM(folder, exact=True, speculation=False, context_length=512) as plain:
        tokens, logprobs = replies(plain)
    with ovserve.LLM(folder, exact=True, context_length=512) as llm:
        found, (drafted, accepted) = replies(llm), tally(llm)
    assert found[0] == tokens
    np.testing.assert_allclose(found[1], logprobs, atol=2e-3)
    assert 10 < accepted < drafted - 2


def test_sampling_is_unchanged(toy, eager):
    def words(llm, seed):
        replies = llm.chat(RANDOM, **DIRECT | {"temperature": 1, "seed": seed, "n": 128}).choices
        return [reply.text for reply in replies], Counter(
            word for r in replies for word in r.text.rstrip(".").split()[1:]
        )

    with ovserve.LLM(toy.folder, exact=True, speculation=False) as plain:
        (same_seed, _), (_, expected) = words(plain, 1), words(plain, 2)
    with ovserve.LLM(toy.folder, exact=True, max_sequences=4) as llm:
        (texts, found), (drafted, accepted) = words(llm, 1), tally(llm)
    assert texts == same_seed
    assert 100 < accepted < drafted - 100
    # A two-sample chi-squared test. With 16 nouns, 37.7 is passed once in 1,000 times.
    nouns = [word for word, _ in expected.most_common(16)]
    assert sum((found[word] - expected[word]) ** 2 / (found[word] + expected[word]) for word in nouns) < 37.7


def test_drafts_obey_a_grammar_and_the_length(qwen_llm, eager):
    before = tally(qwen_llm)
    reply = qwen_llm.chat(
        "Count from 8 to 20", response_format={"type": "regex", "regex": r"8, 9, 10, 7, (\d\d, ){3}"}, **DIRECT
    )
    assert reply.text.startswith("8, 9, 10, 7, ") and reply.finish_reason == "stop"
    assert [len(qwen_llm.chat("Count from 8 to 20", max_tokens=n, **DIRECT).tokens) for n in range(1, 9)] == list(
        range(1, 9)
    )
    assert (tally(qwen_llm) > before).all()


def test_a_checkpoint_without_mtp_tensors_or_a_tower_just_works(tmp_path):
    source = copy_toy(tmp_path / "source")
    (shard,) = source.glob("*.safetensors")
    save_file(
        {k: v for k, v in load_file(shard).items() if "mtp" not in k and "visual" not in k},
        source / "model.safetensors",
    )
    for path in (shard, source / "model.safetensors.index.json"):
        path.unlink()
    assert json.loads((source / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"]
    with ovserve.LLM(source, tmp_path / "repo") as llm:
        assert llm.chat("Count from 8 to 11", **DIRECT).text == "8, 9, 10, 11"


def test_lookup_takes_the_longest_and_latest_match():
    tokens = [1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3]
    assert (Lookup().find(tokens, 2), Lookup().find([*tokens, 5, 2, 3], 1), Lookup().find([1, 2], 3)) == (
        (3, [7, 9]),
        (2, [5]),
        (0, []),
    )


def test_draft_length_follows_acceptance_and_load():
    def length(chance, sequences, token_seconds):
        pacer = Pacer()
        pacer.timed_step(sequences, 0, plain := 1 + sequences * token_seconds)
        for _ in range(20):
            pacer.timed_step(sequences, 2, plain + 2 * token_seconds)
        return pacer.lengths([(chance, 7, False)] * sequences, sequences, 100)[0]

    assert length(0.95, 1, 0.1) == 7 > length(0.6, 1, 0.1) > length(0.05, 1, 0.1) == 0
    assert length(0.7, 1, 0.2) > length(0.7, 16, 0.2) == 0
    rate = AcceptanceRate(2.1)
    for _ in range(20):
        rate.observe(0, rejected=True)
    assert rate.chance < 0.1
