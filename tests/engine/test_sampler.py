import numpy as np
import pytest

from ovserve.common.events import Prompt
from ovserve.common.request import SamplingParams
from ovserve.engine.sampler import Sampler, best
from ovserve.errors import EngineError

HIDDEN = np.zeros(4, np.float32)
DRAWS = 3000


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way, by sorting."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[(weights.cumsum() - weights >= top_p * weights.sum()) | (weights < min_p)] = 0
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 700, "temperature": 3.0},
        {"top_p": 0.3},
        {"top_p": 0.6, "temperature": 4.0},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "temperature": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options):
    logits = np.random.default_rng(0).normal(0, 3, 9001).astype(np.float32)
    expected = distribution(logits, **options)
    sampler = Sampler(SamplingParams(seed=1, **options), Prompt([]), 0, None)
    observed = np.bincount([sampler.sample(logits, HIDDEN).token for _ in range(DRAWS)], minlength=len(logits))
    assert not observed[expected == 0].any()
    # Kolmogorov's test, at about the 0.1% level, by rank and by id.
    for order in (np.argsort(-logits), slice(None)):
        assert np.abs((observed / DRAWS - expected)[order].cumsum()).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_the_narrowest_settings_are_greedy(options):
    logits = np.random.default_rng(1).normal(0, 0.1, 20_000).astype(np.float32)
    assert Sampler(SamplingParams(**options), Prompt([]), 0, None).sample(logits, HIDDEN).token == logits.argmax()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2.0}, [0, 2, 0, 0]),
        ({"logit_bias": {3: 6.0}}, [3, 3, 3, 3]),
        ({"logit_bias": {0: -100.0}, "repetition_penalty": 2.0}, [2, 1, 1, 1]),
    ],
    ids=str,
)
def test_penalties_and_biases(options, expected):
    sampler = Sampler(SamplingParams(temperature=0, **options), Prompt([1]), 0, None)
    logits = np.array([4, 3, 2.2, -1], np.float32)
    assert [sampler.sample(logits.copy(), HIDDEN).token for _ in expected] == expected


def test_logprobs_are_the_models_own():
    logits = np.log(np.array([0.1, 0.6, 0.3], np.float32))
    choice = Sampler(SamplingParams(temperature=0.3, logit_bias={0: 100}, logprobs=2), Prompt([]), 0, None).sample(
        logits, HIDDEN
    )
    assert (choice.token, np.exp(choice.logprob)) == (0, pytest.approx(0.1))
    assert [(token, round(np.exp(logprob), 5)) for token, logprob in choice.alternatives] == [(1, 0.6), (2, 0.3)]


@pytest.mark.parametrize("size", [10, 300, 8192, 50_001])
def test_best_finds_the_highest_wherever_they_are(size):
    for logits in (np.random.default_rng(size).permutation(size), np.arange(size), -np.arange(size)):
        assert best(logits.astype(np.float32), 256).tolist() == sorted(np.argsort(-logits)[:256])


@pytest.mark.parametrize("size", [100, 20_000])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_never_a_token(size, value):
    logits = np.random.default_rng(0).normal(size=size).astype(np.float32)
    logits[7] = value
    with pytest.raises(EngineError):
        Sampler(SamplingParams(temperature=0), Prompt([]), 0, None).sample(logits, HIDDEN)


@pytest.mark.parametrize("window", [None, 0, 1, 4, 30])
def test_penalties_look_only_at_their_window(window):
    random, prompt, reply = np.random.default_rng(0), [1, 2, 3, 1, 4, 5], []
    options = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {2: 1}}
    sampler = Sampler(SamplingParams(temperature=0, repetition_window=window, **options), Prompt(prompt), 0, None)
    for _ in range(60):
        logits = random.normal(0, 1, 8).astype(np.float32)
        seen, replied = (
            tokens[max(0, len(tokens) - window) if window is not None else 0 :] for tokens in (prompt + reply, reply)
        )
        expected = np.where(np.isin(range(8), seen), np.where(logits > 0, logits / 1.5, logits * 1.5), logits)
        counts = np.bincount(replied, minlength=8)
        expected += (np.arange(8) == 2) - 0.5 * (counts > 0) - 0.25 * counts
        reply.append(sampler.sample(logits, HIDDEN).token)
        assert reply[-1] == expected.argmax()
