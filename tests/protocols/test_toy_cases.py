"""The toy models' known answers at INT4, through each protocol's own SDK and Qwen's own template."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import openai
import pytest

from tests.support import sdks
from tests.support.models import ALL_CASES, ALL_MOE_CASES
from tests.support.server import served

EVERY = [case | {"model": model} for model, cases in (("dense", ALL_CASES), ("moe", ALL_MOE_CASES)) for case in cases]
CASES = [case for case in EVERY if not case["id"].startswith("video")]
PROTOCOLS = {
    "chat": sdks.ask_chat,
    "responses": sdks.ask_responses,
    "anthropic": sdks.ask_anthropic,
    "ollama": sdks.ask_ollama,
}


@pytest.fixture(scope="module")
def server(qwen_toys):
    with served("dense", "moe", "--repo", qwen_toys.root) as server:
        yield sdks.with_other_clients(server)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "protocol", [pytest.param(name, marks=[pytest.mark.slow] * (name != "chat")) for name in PROTOCOLS]
)
def test_one_at_a_time(server, protocol, stream):
    for case in CASES:
        answer = PROTOCOLS[protocol](server, case, stream)
        assert answer == sdks.expected(case), (case["model"], case["id"])
        # The other protocols can't keep the order of a tool's keys.
        if protocol == "chat" or "tools" not in case["request"]:
            assert answer.prompt_tokens == len(case["prompt_ids"]), (case["model"], case["id"])


def test_all_at_once(server):
    work = list(product(CASES, PROTOCOLS.values(), [False, True]))
    with ThreadPoolExecutor(len(work)) as pool:
        answers = list(pool.map(lambda job: job[1](server, job[0], job[2]), work))
    assert answers == [sdks.expected(case) for case, *_ in work]


def test_video_is_refused_by_name(server):
    for case in (case for case in EVERY if case not in CASES):
        with pytest.raises(openai.BadRequestError, match="'video' is not supported"):
            sdks.ask_chat(server, case, False)
