"""The toys' known answers from a server, with every stage on the GPU. They have tools, images and long replies."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import sdks
from tests.support.models import ALL_CASES, ALL_MOE_CASES
from tests.support.server import served

pytestmark = pytest.mark.gpu


def cases_of(model, cases):
    return [case | {"model": model} for case in cases if not case["id"].startswith("video")]


def check_alone(server, cases):
    for case in cases:
        assert sdks.ask_chat(server, case, True) == sdks.expected(case), case["id"]


def check_all_at_once(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda case: sdks.ask_chat(server, case, False), cases))
    assert answers == list(map(sdks.expected, cases))


def test_the_dense_toy_twice_over_alone_and_all_at_once(qwen_toys, each_gpu):
    cases = cases_of("dense", ALL_CASES)
    assert max(len(case["output_ids"]) for case in cases) > 700
    with served("dense", "--repo", qwen_toys.root, env=each_gpu.environment) as server:
        assert "3 stages on" in server.log
        assert "the CPU:" not in server.log
        for _ in range(2):
            check_all_at_once(server, cases)
            check_alone(server, cases)
        assert server.metric("cached_prompt_tokens_total") > 0


def test_the_moe_toy_with_its_experts_on_the_gpu(qwen_toys, each_gpu):
    cases = cases_of("moe", ALL_MOE_CASES)
    with served("moe", "--repo", qwen_toys.root, "--device", "GPU", env=each_gpu.environment) as server:
        assert "2 stages on" in server.log
        assert "the CPU:" not in server.log
        check_all_at_once(server, cases)
        check_alone(server, [case for case in cases if len(case["output_ids"]) < 20])
