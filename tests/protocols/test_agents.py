"""What particular clients rely on, beyond a chat's answer."""

import asyncio
import json
import shutil
from datetime import UTC, datetime

import anthropic
import ollama
import openai
import pytest

from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.generation import Generation
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.common.events import Prompt
from ovserve.common.request import SamplingParams
from tests.support.hub import Hub
from tests.support.models import TOY, user
from tests.support.sdks import with_other_clients
from tests.support.server import eventually, served

WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DIGITS = {"type": "integer", "minimum": 0, "maximum": 99}
SYSTEM = "Answer briefly and clearly. " * 30
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def server(qwen_toys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    hub = Hub(folder / "home")
    hub.folders["org/toy"] = TOY
    shutil.copytree(qwen_toys.root / "dense", folder / "repo/m")
    with served("--repo", folder / "repo", "--context-length", 4096, env=hub.environment, cwd=TOY.parent) as server:
        yield with_other_clients(server)
    hub.close()


def message(server, text="Count from 8 to 11", **fields):
    return server.anthropic.messages.create(
        **{"model": "m", "max_tokens": 99, "messages": user(text), "extra_body": GREEDY} | fields
    )


def test_claude_codes_changing_first_line_doesnt_spoil_the_cache(server):
    def cached(mark):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={mark};", SYSTEM)]
        return message(server, system=system).usage.cache_read_input_tokens

    assert (cached("1a"), cached("2b") > 100) == (0, True)
    assert server.metric("cached_prompt_tokens_total") > 100


def test_anthropics_other_fields(server):
    stopped = message(server, stop_sequences=[", 10"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("8, 9", "stop_sequence", ", 10")
    assert message(server, max_tokens=1).stop_reason == "max_tokens"
    begun = [*user("Count from 8 to 11"), {"role": "assistant", "content": "8, 9,"}]
    assert message(server, messages=begun).content[0].text == " 10, 11"
    tools = [WEATHER | {"input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}]
    forced = message(
        server,
        "What is the weather in Paris and Rome?",
        tools=tools,
        tool_choice={"type": "tool", "name": "get_weather"},
    )
    assert [block.input for block in forced.content] == [{"city": "Paris"}]
    counted = server.anthropic.messages.count_tokens(
        model="m", messages=user("What is the weather in Paris and Rome?"), tools=tools
    )
    assert counted.input_tokens == forced.usage.input_tokens + forced.usage.cache_read_input_tokens
    assert (
        message(server, output_config={"format": {"type": "json_schema", "schema": DIGITS}})
        .content[0]
        .text.strip()
        .isdigit()
    )
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*4096") as caught:
        message(server, "word " * 5000, stream=True)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_codexs_kinds_of_tool(server):
    tools = [
        {"type": "web_search"},
        {
            "type": "namespace",
            "name": "mcp",
            "description": "",
            "tools": [{"type": "function", "parameters": CITY} | WEATHER],
        },
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
    ]
    request = {"model": "m", "instructions": "Be brief.", "tools": tools, "reasoning": {"effort": "none"}, **GREEDY}
    history = [{"role": "developer", "content": "Be kind."}, *user("What is the weather in Paris?")]
    (call,) = server.responses.create(
        input=history, tool_choice={"type": "function", "name": "mcp__get_weather"}, **request
    ).output
    assert (call.type, call.namespace, call.name, list(json.loads(call.arguments))) == (
        "function_call",
        "mcp",
        "get_weather",
        ["city"],
    )
    events = list(
        server.responses.create(
            input=history, tool_choice={"type": "custom", "name": "patch"}, stream=True, max_output_tokens=60, **request
        )
    )
    (custom,) = events[-1].response.output
    assert (custom.type, custom.name) == ("custom_tool_call", "patch")
    assert [event.sequence_number for event in events] == list(range(len(events)))

    history += [
        custom.model_dump(exclude_none=True),
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "sunny"},
    ]
    assert server.responses.create(input=history, **request).output_text == "Result: sunny"


def test_the_other_fields_of_responses(server):
    request = {"model": "m", "input": "Count from 8 to 11", **GREEDY}
    cut = server.responses.create(max_output_tokens=1, **request)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (
        server.responses.create(text={"format": {"type": "json_schema", "name": "n", "schema": DIGITS}}, **request)
        .output_text.strip()
        .isdigit()
    )
    with pytest.raises(openai.BadRequestError, match="`previous_response_id` is not supported"):
        server.responses.create(previous_response_id="resp_1", **request)


def test_ollamas_generate(server):
    reply = server.ollama.generate("m:latest", "What is the code?", system="The code is 4821.", options=GREEDY)
    assert (reply.response, bool(reply.thinking), reply.eval_duration > 0) == ("The code is 4821.", True, True)
    raw = "<|im_start|>user\nCount from 8 to 11<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    reply = server.ollama.generate("m:1", raw, raw=True, options=GREEDY | {"num_predict": 2, "num_ctx": 9, "seed": -1})
    assert (reply.response, reply.done_reason) == ("8,", "length")
    assert server.ollama.generate("m", "Hi", format=DIGITS, options=GREEDY).response.strip().isdigit()
    with pytest.raises(ollama.ResponseError, match="`template` is not supported"):
        server.ollama.generate("m", "Hi", template="{{ .Prompt }}")


def test_what_copilot_asks_of_ollama(server):
    assert all(part.isdigit() for part in server.fetch("/api/version")[1]["version"].split("."))
    shown = server.ollama.show("m")
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096


def test_keep_alive(server):
    assert server.ollama.generate("m", keep_alive="1h30m").done_reason == "load"
    (running,) = server.ollama.ps().models
    assert 5300 < (running.expires_at - datetime.now(UTC)).total_seconds() <= 5400
    assert server.ollama.chat("m", keep_alive=0).done_reason == "unload"
    assert server.ollama.ps().models == []
    assert (
        server.ollama.chat("m", user("What is 2 + 2?"), keep_alive=0, options=GREEDY).message.content == "The sum is 4."
    )
    eventually(lambda: not server.workers())


def test_pull_and_delete(server):
    for stream in (True, False):
        progress = server.ollama.pull("hf.co/org/toy", stream=stream)
        assert (list(progress)[-1] if stream else progress).status == "success"
    assert {model.model: model.details.quantization_level for model in server.ollama.list().models} == {
        "m": "int4",
        "org/toy": "int4",
    }
    assert "org/toy@2" not in server.states()
    # The last is a folder in the server's working directory.
    for name, text in (("org/absent", "doesn't offer it"), (str(TOY), "Hugging Face id"), ("toy", "doesn't offer it")):
        with pytest.raises(ollama.ResponseError, match=text):
            list(server.ollama.pull(name, stream=True))
    assert server.ollama.delete("org/toy").status == "success"
    with pytest.raises(ollama.ResponseError, match="404"):
        server.ollama.delete("org/toy")


def test_tokenize_and_detokenize(server):
    tokens = server.fetch("/tokenize", {"model": "m", "prompt": "Héllo<|im_end|>"})[1]["tokens"]
    assert server.fetch("/v3/tokenize", {"model": "m", "text": ["Héllo<|im_end|>"]})[1]["tokens"] == [tokens]
    assert server.fetch("/detokenize", {"model": "m", "tokens": tokens})[1]["prompt"] == "Héllo<|im_end|>"
    assert server.fetch("/detokenize", {"model": "m", "tokens": [-1]})[0] == 400
    reply = server.chat.completions.create(model="m", messages=user("Hi"), max_tokens=1)
    assert server.fetch("/tokenize", {"model": "m", "messages": user("Hi")})[1]["count"] == reply.usage.prompt_tokens


def test_a_server_is_never_silent_while_a_prompt_is_read(llm, monkeypatch):
    monkeypatch.setattr("ovserve.chat.generation._SILENCE_SECONDS", 0.001)
    model = llm._model
    generation = Generation(
        model.engine,
        model.tokenizer,
        [Prompt([7] * 2000)],
        SamplingParams(max_tokens=1),
        lambda: MarkupParser(Hermes()),
    )

    async def read():
        return [len(delta.tokens) async for delta in generation.stream_async(reader_timeout=30)]

    *waits, last = asyncio.run(read())
    assert (set(waits), last) == ({0}, 1)
