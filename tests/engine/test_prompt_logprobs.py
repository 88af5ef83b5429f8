from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ovserve
from tests.support.models import TOY, random_tokens, reference_logits

PROMPT = random_tokens(300)


@pytest.fixture(scope="module")
def expected():
    logits = reference_logits(TOY, PROMPT)[:-1, :2048].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def scored(llm, length, **options):
    return llm.complete(PROMPT[:length], prompt_logprobs=1, max_tokens=4, ignore_eos=True, **options)


def test_they_match_transformers_whatever_is_cached_or_runs_beside_them(repository, toy_fp16, expected):
    with ovserve.LLM("toy-fp16", repository.root, exact=True, max_sequences=3) as llm, ThreadPoolExecutor(4) as pool:
        llm.complete(PROMPT, max_tokens=1)
        # The request with several replies is preempted for the others, in the middle of its prompt.
        jobs = [pool.submit(scored, llm, length, n=n) for length, n in ((300, 3), (300, 1), (65, 1), (1, 1))]
        for reply in (choice for job in jobs for choice in job.result().choices):
            first, *others = reply.prompt_logprobs
            assert (
                first.logprob is None and [token.token for token in reply.prompt_logprobs] == PROMPT[: 1 + len(others)]
            )
            own = expected[range(len(others)), PROMPT[1 : 1 + len(others)]]
            assert [token.logprob for token in others] == pytest.approx(own.tolist(), abs=0.05)
            best = expected[: len(others)].max(axis=1).tolist()
            assert [token.alternatives[0].logprob for token in others] == pytest.approx(best, abs=0.05)
        assert [len(job.result().prompt_logprobs) for job in jobs] == [300, 300, 65, 1]


def test_their_number_is_bounded(llm):
    with pytest.raises(ovserve.RequestError, match="1048576"):
        llm.complete(PROMPT * 2, prompt_logprobs=20, n=128)
