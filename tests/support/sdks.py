"""Puts a toy case to the server through each SDK, and gives the answer in one shape."""

import json
from dataclasses import dataclass, field

import anthropic
import ollama

from tests.support.images import image_part, in_base64
from tests.support.server import NO_REUSE


@dataclass
class Answer:
    reasoning: str
    text: str
    calls: list
    output_tokens: int
    prompt_tokens: int = field(default=0, compare=False)


def expected(case):
    message = case["message"]
    found = [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", [])
    ]
    return Answer(message.get("reasoning_content", ""), message["content"], found, len(case["output_ids"]))


def with_other_clients(server):
    url = f"http://{server.address}"
    server.anthropic = anthropic.Anthropic(
        base_url=url, api_key="-", max_retries=0, default_headers=NO_REUSE, _strict_response_validation=True
    )
    server.ollama = ollama.Client(url, headers=NO_REUSE)
    return server


def parts(message):
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)


def calls(message):
    return [
        (call["id"], call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


def functions(case):
    return [tool["function"] for tool in case["request"].get("tools", [])]


def thinks(case):
    return case["request"]["chat_template_kwargs"]["enable_thinking"]


def with_images(messages):
    return [m | {"content": [image_part(**p) if p["type"] == "image" else p for p in parts(m)]} for m in messages]


def ask_chat(server, case, stream):
    messages = with_images(case["request"]["messages"])
    request = {
        "model": case["model"],
        "messages": messages,
        "temperature": 0,
        "extra_body": case["request"] | {"messages": messages},
    }
    if stream:
        with server.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = server.chat.completions.create(**request)
    message = reply.choices[0].message
    found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    assert reply.choices[0].finish_reason == ("tool_calls" if found else "stop")
    reasoning = getattr(message, "reasoning_content", "")
    return Answer(reasoning, message.content or "", found, reply.usage.completion_tokens, reply.usage.prompt_tokens)


def ask_responses(server, case, stream):
    items = []
    for message in case["request"]["messages"]:
        if reasoning := message.get("reasoning_content"):
            items.append(
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
            )
        content = [
            {"type": "input_image", "image_url": image_part(**part)["image_url"]["url"]}
            if part["type"] == "image"
            else part | {"type": "input_text"}
            for part in parts(message)
        ]
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
        elif content:
            items.append({"role": message["role"], "content": content})
        items += [
            {"type": "function_call", "call_id": key, "name": name, "arguments": text}
            for key, name, text in calls(message)
        ]
    request = {
        "model": case["model"],
        "input": items,
        "temperature": 0,
        "reasoning": {"effort": "low" if thinks(case) else "none"},
    }
    request["tools"] = [{"type": "function"} | function for function in functions(case)]
    if stream:
        with server.responses.stream(**request) as events:
            streamed = "".join(event.delta for event in events if event.type.endswith(".delta"))
            reply = events.get_final_response()
        assert streamed == "".join(
            i.arguments if i.type == "function_call" else i.content[0].text for i in reply.output
        )
    else:
        reply = server.responses.create(**request)
    assert reply.status == "completed"
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    found = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return Answer(reasoning, reply.output_text, found, reply.usage.output_tokens, reply.usage.input_tokens)


def ask_anthropic(server, case, stream):
    request = {"model": case["model"], "max_tokens": 2000, "extra_body": {"temperature": 0}, "messages": []}
    for message in case["request"]["messages"]:
        blocks = [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(part)}}
            if part["type"] == "image"
            else part
            for part in parts(message)
        ]
        if reasoning := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": reasoning, "signature": ""})
        blocks += [
            {"type": "tool_use", "id": key, "name": name, "input": json.loads(text)}
            for key, name, text in calls(message)
        ]
        if message["role"] == "system":
            request["system"] = blocks
        elif message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}
            request["messages"].append({"role": "user", "content": [result]})
        else:
            request["messages"].append({"role": message["role"], "content": blocks})
    request["tools"] = [
        {"name": f["name"], "description": f.get("description"), "input_schema": f["parameters"]}
        for f in functions(case)
    ]
    request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinks(case) else {}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**request)
    reasoning, text = (
        "".join(getattr(block, kind) for block in reply.content if block.type == kind) for kind in ("thinking", "text")
    )
    found, usage = [(block.name, block.input) for block in reply.content if block.type == "tool_use"], reply.usage
    assert reply.stop_reason == ("tool_use" if found else "end_turn")
    return Answer(reasoning, text, found, usage.output_tokens, usage.input_tokens + usage.cache_read_input_tokens)


def ask_ollama(server, case, stream):
    messages = [
        {
            "role": message["role"],
            "content": "".join(part.get("text", "") for part in parts(message)),
            "thinking": message.get("reasoning_content"),
            "images": [in_base64(part) for part in parts(message) if part["type"] == "image"],
            "tool_calls": [
                {"function": {"name": name, "arguments": json.loads(text)}} for _, name, text in calls(message)
            ],
        }
        for message in case["request"]["messages"]
    ]
    reply = server.ollama.chat(
        case["model"],
        messages,
        tools=case["request"].get("tools"),
        think=thinks(case),
        stream=stream,
        options={"temperature": 0},
    )
    chunks = list(reply) if stream else [reply]
    reasoning, text = ("".join(chunk.message.get(kind) or "" for chunk in chunks) for kind in ("thinking", "content"))
    found = [
        (call.function.name, call.function.arguments) for chunk in chunks for call in chunk.message.tool_calls or []
    ]
    assert [chunk.done_reason for chunk in chunks if chunk.done] == ["stop"]
    return Answer(reasoning, text, found, chunks[-1].eval_count, chunks[-1].prompt_eval_count)
