"""What the clients of other servers send, over HTTP and with Qwen's own template."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import sdks
from tests.support.models import ROOT, user
from tests.support.server import served

CHAT = "/v1/chat/completions"
GREEDY = {"model": "dense", "temperature": 0}
SUM, COUNT = "What is 37 + 45?", "Count from 1 to 9"


@pytest.fixture(scope="module")
def server(qwen_toys):
    with served("dense", "--repo", qwen_toys.root, "--context-length", 4096, "--max-sequences", 4) as server:
        yield sdks.with_other_clients(server)


def post(server, path, **body):
    status, reply, _ = server.fetch(path, body | {"model": "dense"})
    assert status == 200, reply
    return reply


def choice(server, text, **fields):
    return post(server, CHAT, **GREEDY | {"messages": user(text), "think": False} | fields)["choices"][0]


def says(server, text, **fields):
    return choice(server, text, **fields)["message"]["content"]


def message(reply):
    return reply["choices"][0]["message"]


def calls(reply):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message(reply)["tool_calls"]
    ]


WEATHER = [("get_weather", {"city": "Paris"})]
REPORTED = {
    "bad-image-in-history": lambda reply: message(reply)["content"] == "The sum is 3.",
    "codex-tool-search": lambda reply: [(i["name"], json.loads(i["arguments"])) for i in reply["output"]] == WEATHER,
    "decimal-field": lambda reply: "price" in json.loads(message(reply)["content"]),
    "echo-logprobs": lambda reply: (
        (table := reply["choices"][0]["logprobs"])["token_logprobs"][0] is None
        and len(table["tokens"]) == reply["usage"]["total_tokens"]
        and max(table["token_logprobs"][1:]) <= 0
    ),
    "fill-in-the-middle": lambda reply: reply["done"] and reply["eval_count"] <= 8,
    "lookahead-in-other-tool": lambda reply: calls(reply) == WEATHER,
    "max-tokens-minus-one": lambda reply: message(reply)["content"] == "The sum is 82.",
    "ollama-logprobs": lambda reply: (
        "".join(token["token"] for token in reply["logprobs"]) == reply["message"]["content"] == "The sum is 3."
        and {len(token["top_logprobs"]) for token in reply["logprobs"]} == {3}
    ),
    "reasoning-object": lambda reply: message(reply) == {"role": "assistant", "content": "The sum is 82."},
    "root-union": lambda reply: calls(reply) == WEATHER,
    "stop-token-ids": lambda reply: message(reply)["content"] == "1",
    "tag-in-regex": lambda reply: re.fullmatch("<think>[a-z]{3}</think>[a-z]{3}", message(reply)["content"]),
    "text-parts-glued": lambda reply: message(reply)["content"] == "lamp\nriver",
}


@pytest.mark.parametrize("path", sorted((ROOT / "tests/data/requests").glob("*.json")), ids=lambda path: path.stem)
def test_requests_that_fail_on_other_servers(server, path):
    request = json.loads(path.read_text(encoding="utf-8"))
    reply = post(server, request["path"], **request["body"])
    assert REPORTED[path.stem](reply), (request["expect"], reply)


def test_stop_ids_and_min_tokens(server):
    assert says(server, COUNT, stop_token_ids=[11], include_stop_str_in_output=True, ignore_eos=True) == "1,"
    assert says(server, COUNT, stop=", 3", include_stop_str_in_output=True) == "1, 2, 3"
    assert says(server, COUNT, stop=",", min_tokens=5) == "1, 2, 3"
    reply = post(server, CHAT, **GREEDY, messages=user(SUM), think=False, min_tokens=30, max_tokens=30)
    assert reply["usage"]["completion_tokens"] == 30 and message(reply)["content"].startswith("The sum is 82.")
    assert server.fetch(CHAT, GREEDY | {"messages": user(SUM), "stop_token_ids": [10**6]})[0] == 400


def test_stops_see_added_tokens(server):
    stopped = choice(server, SUM, think=True, stop="</think>")
    assert (stopped["finish_reason"], stopped["message"]["content"]) == ("stop", "")
    assert stopped["message"]["reasoning_content"].startswith("Ones")
    endless = {"ignore_eos": True, "max_tokens": 40}
    assert says(server, SUM, stop="<|im_end|>", **endless) == "The sum is 82."
    assert says(server, SUM, stop="2.<|im_end|>", **endless) == "The sum is 8"
    assert says(server, SUM, skip_special_tokens=False, **endless).startswith("The sum is 82.<|im_end|>")


def test_bad_words(server):
    assert says(server, "Repeat: lamp river stone") == "lamp river stone"
    answer = says(server, "Repeat: lamp river stone", bad_words=["river stone"], max_tokens=12)
    assert answer.startswith("lamp river") and "river stone" not in answer


@pytest.mark.parametrize("format", [{}, {"guided_regex": "[0-9]{2}"}], ids=["free", "constrained"])
def test_a_thinking_budget_ends_the_thinking_and_leaves_an_answer(server, format):
    whole = choice(server, SUM, think=True)["message"]["reasoning_content"]
    reply = post(server, CHAT, **GREEDY, messages=user(SUM), thinking_token_budget=5, max_tokens=60, **format)
    assert whole.startswith(cut := message(reply)["reasoning_content"]) and 0 < len(cut) < len(whole)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5 + 2 and message(reply)["content"]
    assert choice(server, SUM, think=True, thinking_budget=500)["message"]["reasoning_content"] == whole
    thinking = {"type": "enabled", "budget_tokens": 5}
    blocks = post(server, "/v1/messages", **GREEDY, messages=user(SUM), max_tokens=60, thinking=thinking)["content"]
    assert blocks[0]["thinking"] == cut


def test_thinking_is_switched_alike_on_every_route(server):
    for switch, thinks in (({"enable_thinking": True}, True), ({"chat_template_kwargs": {"thinking": False}}, False)):
        chat = GREEDY | switch | {"messages": user(SUM)}
        assert ("reasoning_content" in message(post(server, CHAT, **chat))) == thinks
        assert ("thinking" in post(server, "/api/chat", **chat, stream=False)["message"]) == thinks
        assert len(post(server, "/v1/messages", **chat)["content"]) == 1 + thinks
        assert len(post(server, "/v1/responses", **GREEDY, **switch, input=SUM)["output"]) == 1 + thinks
        assert bool(post(server, "/v2/models/dense/generate", **chat)["reasoning_output"]) == thinks
    hidden = post(server, CHAT, **GREEDY, messages=user(SUM), reasoning={"exclude": True})
    assert message(hidden) == {"role": "assistant", "content": "The sum is 82."}


def test_a_reply_is_continued_inside_its_thinking(server):
    whole = choice(server, SUM, think=True)["message"]
    begun = [*user(SUM), {"role": "assistant", "reasoning_content": "Ones:"}]
    rest = message(
        post(server, CHAT, **GREEDY, messages=begun, continue_final_message=True, add_generation_prompt=False)
    )
    assert ("Ones:" + rest["reasoning_content"], rest["content"]) == (whole["reasoning_content"], whole["content"])


def test_echo_streams_as_it_answers_and_no_tokens_may_be_asked_for(server):
    request = GREEDY | {"prompt": ["Repeat: lamp", "Count"], "echo": True, "logprobs": 2, "n": 2}
    whole = post(server, "/v1/completions", **request, max_tokens=3)["choices"]
    assert [each["text"][:5] for each in whole] == ["Repea", "Repea", "Count", "Count"]
    chunks = [
        json.loads(line[6:])
        for line in post(server, "/v1/completions", **request, max_tokens=3, stream=True).split("\n\n")[:-2]
    ]
    first = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == 0]
    assert "".join(piece["text"] for piece in first) == whole[0]["text"]
    assert [token for piece in first for token in piece["logprobs"]["tokens"]] == whole[0]["logprobs"]["tokens"]
    only = post(server, "/v1/completions", **request, max_tokens=0)
    assert only["usage"]["completion_tokens"] == 0 and only["choices"][0]["text"] == "Repeat: lamp"
    assert "".join(only["choices"][0]["logprobs"]["tokens"]) == "Repeat: lamp"


def test_an_end_token_has_a_logprob_after_an_echo(server):
    """Evaluators drop the last one, whatever it is."""
    prompt = f"<|im_start|>user\n{SUM}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nThe sum is 82."
    reply = post(server, "/v1/completions", **GREEDY, prompt=prompt, echo=True, logprobs=1, max_tokens=1)["choices"][0]
    assert reply["logprobs"]["tokens"][-2:] == [".", "<|im_end|>"] and reply["text"] == prompt


def test_vllms_prompt_logprobs(server):
    reply = post(server, CHAT, **GREEDY, messages=user(SUM), prompt_logprobs=1, max_tokens=1)
    first, *others = reply["prompt_logprobs"]
    assert first is None and len(others) == reply["usage"]["prompt_tokens"] - 1
    assert all(min(each["rank"] for each in token.values()) == 1 for token in others)


def test_logprobs_in_responses_and_in_ollamas_stream(server):
    request = {"input": SUM, "reasoning": {"effort": "none"}, "top_logprobs": 2} | GREEDY
    text = server.responses.create(**request).output[0].content[0]
    assert "".join(token.token for token in text.logprobs) == text.text and len(text.logprobs[0].top_logprobs) == 2
    deltas = [e for e in server.responses.create(**request, stream=True) if e.type == "response.output_text.delta"]
    assert "".join(token.token for delta in deltas for token in delta.logprobs) == text.text
    chunks = server.ollama.chat("dense", user(SUM), think=False, logprobs=True, stream=True, options={"temperature": 0})
    assert "".join(token.token for chunk in chunks for token in chunk.logprobs or []) == text.text


def test_fill_in_the_middle_is_one_prompt_on_three_routes(server):
    prefix, suffix, few = "a = '<|fim_suffix|>'\nb =", "\nc", {"temperature": 0, "max_tokens": 6}
    plain = [
        token
        for text in ("a = '<", "|fim_suffix|>'\nb =")
        for token in post(server, "/tokenize", prompt=text)["tokens"]
    ]
    tokens = [2038, *plain, 2040, *post(server, "/tokenize", prompt=suffix)["tokens"], 2039]
    expected = post(server, "/v1/completions", prompt=tokens, **few)["choices"][0]["text"]
    reply = post(server, "/v1/completions", prompt=prefix, suffix=suffix, **few)
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (expected, len(tokens))
    assert (
        post(server, "/api/generate", prompt=prefix, suffix=suffix, stream=False, options=few)["response"] == expected
    )
    filled = post(server, "/infill", input_prefix=prefix[:-3], prompt=prefix[-3:], input_suffix=suffix, **few)
    assert (filled["content"], filled["tokens_evaluated"]) == (expected, len(tokens))


def test_infill_as_llama_cpps_editor_plugins_ask(server):
    request = {"input_prefix": "def f():\n", "input_suffix": "", "prompt": "    ", "id_slot": 0, "cache_prompt": True}
    request |= {"input_extra": [{"filename": "a.py", "text": "x = 1\n" * 9, "time": 1}], "t_max_prompt_ms": 500}
    assert post(server, "/infill", **request, n_predict=0, samplers=[], t_max_predict_ms=1)["content"] == ""
    request |= {"samplers": ["top_k", "top_p", "infill"], "grammar": r'root ::= "a\n\n    b\n  c"', "n_predict": 64}
    reply = post(server, "/infill", **request, n_indent=4, response_fields=["content", "timings/cache_n", "absent"])
    assert reply.keys() == {"content", "timings/cache_n"} and reply["timings/cache_n"] > 20
    assert reply["content"] == "a\n\n    b\n"
    events = [json.loads(line[6:]) for line in post(server, "/infill", **request, stream=True).split("\n\n")[:-1]]
    assert "".join(event["content"] for event in events) == "a\n\n    b\n  c" and events[-1]["stop_type"] == "eos"


def test_a_tool_search_is_a_call_that_brings_tools(server):
    search = {
        "type": "tool_search",
        "execution": "client",
        "parameters": {"properties": {"query": {"const": "sky"}}, "required": ["query"]},
    }
    request = GREEDY | {"reasoning": {"effort": "none"}, "tools": [search], "max_output_tokens": 60}
    asked = user("What is the weather in Paris?")
    (call,) = server.responses.create(**request, input=asked, tool_choice="required").output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "sky"})
    found = {"type": "function", "name": "get_weather", "parameters": {"properties": {"city": {"const": "Paris"}}}}
    result = {
        "type": "tool_search_output",
        "call_id": call.call_id,
        "tools": [{"type": "namespace", "name": "sky", "tools": [found]}],
    }
    named = {"type": "function", "name": "get_weather", "namespace": "sky"}
    (call,) = server.responses.create(**request, input=[*asked, call.to_dict(), result], tool_choice=named).output
    assert (call.name, call.namespace) == ("get_weather", "sky")


def test_items_of_other_models_dont_end_a_conversation(server):
    items = [
        {"type": "local_shell_call", "id": "1", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "a", "output": "lamp"},
        {"type": "mcp_call", "id": "2", "name": "f", "arguments": "{}", "error": {"message": "down"}},
        {"type": "web_search_call", "id": "3", "action": {"query": "x"}},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "item_reference", "id": "rs_1"},
        {"role": "user", "content": [{"type": "input_file", "file_id": "f"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Noted.", "annotations": []}]},
    ]
    reply = server.responses.create(**GREEDY, input=[*items, *user(SUM)], reasoning={"effort": "none"})
    assert reply.output_text == "The sum is 82."
    status, refusal, _ = server.fetch("/v1/responses", GREEDY | {"input": [{"id": "msg_1"}, *user(SUM)]})
    assert status == 400 and "`store`" in refusal["error"]["message"]


def test_codex_is_told_of_a_full_context_inside_the_stream(server):
    request = GREEDY | {"input": "lamp " * 5000, "stream": True}
    status, events, _ = server.fetch("/v1/responses", request, originator="codex_cli_rs")
    assert status == 200 and events.startswith("event: response.failed") and "context_length_exceeded" in events
    assert server.fetch("/v1/responses", request)[0] == 400


def test_the_list_of_models_has_the_context(server):
    assert server.fetch("/v1/models")[1]["data"][0]["max_model_len"] == 4096


@pytest.mark.parametrize(("requests", "n"), [(1, 64), (4, 1)])
def test_endless_replies_cant_hold_the_model(server, requests, n):
    with ThreadPoolExecutor(requests) as pool:
        streams = [server.endless("dense", n=n) for _ in range(requests)]
        readers = [pool.submit(lambda s: [chunk.choices[0].finish_reason for chunk in s], stream) for stream in streams]
        assert says(server, SUM) == "The sum is 82."
        assert not any(reader.done() for reader in readers)
        assert server.metric("requests_running") + server.metric("requests_waiting") >= requests * n
        for stream in streams:
            stream.close()
