import json
import math
import urllib.error
import urllib.request

import openai
import pytest

from tests.support.hub import run_cli
from tests.support.models import SMOL, user
from tests.support.server import served

DIRECT = {"model": "toy", "temperature": 0, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
COUNT = "<|im_start|>user\nCount from 8 to 11<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def client(repository, toy, smol):
    with served("--repo", repository.root, "--context-length", 2048) as client:
        yield client


def post(client, path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{client.base_url}{path}", data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_health_and_models_on_loopback(client):
    assert client.base_url.host == "127.0.0.1"
    with urllib.request.urlopen(str(client.base_url.join("/health"))) as response:
        assert json.load(response) == {"status": "ok"}
    assert {"toy", SMOL} <= {model.id for model in client.models.list()}
    assert client.models.retrieve(SMOL).id == SMOL


def test_a_real_model_answers(client):
    reply = client.chat.completions.create(
        model=SMOL, messages=user("What is the capital of France?"), temperature=0, max_completion_tokens=12
    )
    assert "Paris" in reply.choices[0].message.content
    assert reply.usage.completion_tokens <= 12


def test_chunks_share_an_id_and_begin_with_the_role(client):
    chunks = list(client.chat.completions.create(messages=user("Count from 8 to 11"), stream=True, n=2, **DIRECT))
    assert len({chunk.id for chunk in chunks}) == 1
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["stop"]
        assert "".join(choice.delta.content or "" for choice in own) == "8, 9, 10, 11"


def test_logprobs_spell_the_reply(client):
    request = {"messages": user("Repeat: café 你好"), "logprobs": True, "top_logprobs": 3, **DIRECT}
    entries = client.chat.completions.create(**request).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "café 你好"
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].logprob == entry.logprob > math.log(0.9)
    chunks = client.chat.completions.create(**request, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_completions_take_texts_and_token_ids(client, llm):
    tokens = llm._model.tokenizer.encode(COUNT)
    for prompt, count in ((COUNT, 1), (tokens, 1), ([COUNT, tokens], 2)):
        reply = client.completions.create(model="toy@1", prompt=prompt, temperature=0, max_tokens=40)
        assert [choice.text for choice in reply.choices] == ["8, 9, 10, 11"] * count
        assert reply.usage.prompt_tokens == len(tokens) * count


def test_completions_stream_with_stops_and_logprobs(client):
    # The SDK's type for these chunks leaves out the null finish reason that OpenAI itself sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="-")
    chunks = list(lenient.completions.create(model="toy", prompt=COUNT, temperature=0, stop=", 1", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "8, 9"
    assert chunks[-1].choices[0].finish_reason == "stop"
    choice = client.completions.create(model="toy", prompt=COUNT, temperature=0, max_tokens=2, logprobs=2).choices[0]
    assert (choice.finish_reason, choice.logprobs.tokens, choice.logprobs.text_offset) == ("length", ["8", ","], [0, 1])
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_with_both_counts(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"3000 tokens.*2048") as caught:
        client.completions.create(model="toy", prompt=[5] * 3000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"n": 10**6}, "n"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"deep": json.loads("[" * 600 + "]" * 600)}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"model": None}, "model"),
    ],
)
def test_a_bad_field_is_named(client, change, field):
    status, body = post(client, "chat/completions", {"model": "toy", "messages": user("Hi")} | change)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", field)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 10**5]
    + [{"model": "toy", "prompt": prompt} for prompt in ("", [], [[]], [-1], [2048], ["a", 1], None)],
    ids=lambda body: repr(body)[:40],
)
def test_a_bad_body_is_a_400(client, body):
    status, reply = post(client, "completions", body)
    assert status == 400
    assert reply["error"]["message"]


def test_nulls_and_unknown_fields_are_harmless(client):
    nulls = dict.fromkeys(["temperature", "stop", "max_tokens", "tools", "stream", "logprobs", "n", "seed"])
    status, body = post(
        client, "completions", nulls | {"model": "toy", "prompt": "Hi", "ignore_eos": True, "user": "x"}
    )
    assert (status, body["usage"]["completion_tokens"]) == (200, 16)


@pytest.mark.parametrize("model", ["absent", "toy@7", "toy@x", "../toy", "/etc", "org/absent", "*", "a\0b"])
def test_an_unknown_model_is_a_404(client, model):
    status, body = post(client, "completions", {"model": model, "prompt": "Hi"})
    assert (status, body["error"]["code"]) == (404, "model_not_found")


def test_other_failures_have_the_error_shape(client):
    assert post(client, "embeddings", {})[1]["error"]["type"] == "invalid_request_error"
    assert post(client, "completions", b" " * (33 << 20))[0] == 413


def test_only_chosen_models_are_served_and_leaving_frees_the_slot(repository, toy, toy_fp16):
    with served("toy", "--repo", repository.root, "--max-sequences", 1) as client:
        assert [model.id for model in client.models.list()] == ["toy"]
        assert post(client, "completions", {"model": "toy-fp16", "prompt": "Hi"})[0] == 404
        endless = {"model": "toy", "messages": user("Hi"), "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**endless, stream=True) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**endless, timeout=0.5)
        # Either of those would hold the only slot for 262,144 tokens.
        assert client.completions.create(model="toy", prompt=COUNT, temperature=0, timeout=60).choices[0].text
    assert client.process.returncode == 0


def test_bench_times_a_server(client):
    arguments = ["--model", SMOL, "--clients", 3, "--prompt-tokens", 80, "--output-tokens", 9, "--rounds", 1, "--json"]
    result = json.loads(run_cli("bench", client.base_url, *arguments).stdout)["custom"]
    assert (result["clients"], result["prompt_tokens"], result["output_tokens"]) == (3, pytest.approx(80, abs=2), 9)
    assert min(result.values()) > 0
    refused = run_cli("bench", client.base_url, "--model", "absent")
    assert (refused.returncode, "404" in refused.stderr) == (1, True)
