"""The toy models' known answers at INT4, through the OpenAI SDK and Qwen's own template."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import CASES, MOE_CASES, TOY, TOY_MOE, copy_toy, qwen_template
from tests.support.server import served

ALL_CASES = [case | {"model": model} for model, cases in (("dense", CASES), ("moe", MOE_CASES)) for case in cases]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    for name, toy in (("dense", TOY), ("moe", TOY_MOE)):
        shutil.copyfile(qwen_template(), copy_toy(folder / name, toy) / "chat_template.jinja")
    with served(folder / "dense", folder / "moe", "--repo", folder / "repo") as client:
        yield client


def ask(client, case, *, stream):
    request = {
        "model": case["model"],
        "messages": case["request"]["messages"],
        "temperature": 0,
        "extra_body": {"chat_template_kwargs": case["request"]["chat_template_kwargs"]},
    }
    if stream:
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        parts, finish = [chunk.choices[0].delta for chunk in chunks], chunks[-1].choices[0].finish_reason
    else:
        last = client.chat.completions.create(**request)
        parts, finish = [last.choices[0].message], last.choices[0].finish_reason
    texts = {
        name: "".join(getattr(part, name, "") or "" for part in parts) for name in ("content", "reasoning_content")
    }
    message = {"role": parts[0].role} | {name: text for name, text in texts.items() if text}
    return message, finish, last.usage.prompt_tokens, last.usage.completion_tokens


def expected(case):
    return case["message"], "stop", len(case["prompt_ids"]), len(case["output_ids"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: f"{case['model']}-{case['id']}")
def test_one_at_a_time(client, case, stream):
    assert ask(client, case, stream=stream) == expected(case)


@pytest.mark.parametrize("stream", [False, True])
def test_all_at_once(client, stream):
    with ThreadPoolExecutor(len(ALL_CASES)) as pool:
        assert list(pool.map(lambda case: ask(client, case, stream=stream), ALL_CASES)) == list(
            map(expected, ALL_CASES)
        )
