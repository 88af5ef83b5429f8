"""Reads a request of the Responses API as a chat."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from ovserve.errors import RequestError
from ovserve.protocols.http import Json
from ovserve.protocols.openai.requests import sampling_options
from ovserve.request import MAX_MESSAGES, Chat, parse

_STORED = ("previous_response_id", "conversation", "background", "prompt")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[_Part] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list["_Tool"] | None = None


class _Choice(Struct):
    type: str
    name: str = ""
    mode: str = "auto"
    tools: list[_Tool] | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Text(Struct):
    format: Json | None = None


class Body(Struct):
    input: str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)]
    model: str | None = None
    stream: bool | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes free text


@dataclass(frozen=True)
class ResponseRequest:
    body: Json
    model: str | None
    stream: bool
    chat: Chat
    options: Json
    callees: dict[str, Callee]  # by the name that the model knows


def read(body: Json) -> ResponseRequest:
    if stored := next((name for name in _STORED if body.get(name)), None):
        raise RequestError(f"`{stored}` is not supported, as nothing is stored; send the whole input.", stored)
    fields = parse(body, Body)
    flat = [
        (tool, group.name if group.tools else None) for group in fields.tools or [] for tool in group.tools or [group]
    ]
    # The other kinds run on OpenAI's servers, and clients offer them whatever the model.
    flat = [(tool, namespace) for tool, namespace in flat if tool.type in ("function", "custom")]
    items = [_Item(content=fields.input)] if isinstance(fields.input, str) else fields.input
    chat = {name: body.get(name) for name in ("parallel_tool_calls", "chat_template_kwargs")} | {
        "messages": _messages([_Item(role="system", content=fields.instructions)] * bool(fields.instructions) + items),
        "tools": [_function(tool, namespace) for tool, namespace in flat],
        "tool_choice": _choice(fields.tool_choice),
        "reasoning_effort": fields.reasoning and fields.reasoning.effort,
    }
    options = sampling_options(body) | {"max_tokens": fields.max_output_tokens, "n": 1, "logprobs": None}
    options["response_format"] = fields.text and fields.text.format
    callees = {_flat_name(t.name, space): Callee(t.name, space, t.type == "custom") for t, space in flat}
    return ResponseRequest(body, fields.model, bool(fields.stream), parse(chat, Chat), options, callees)


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _function(tool: _Tool, namespace: str | None) -> Json:
    grammar = (tool.format or {}).get("definition")
    description = "\n\n".join(
        filter(None, [tool.description, grammar and f"The input follows this grammar:\n{grammar}"])
    )
    function: Json = {"name": _flat_name(tool.name, namespace)} | ({"description": description} if description else {})
    return {
        "type": "function",
        "function": function | {"parameters": _FREE_TEXT if tool.type == "custom" else tool.parameters or {}},
    }


def _choice(choice: str | _Choice | None) -> Any:
    if not isinstance(choice, _Choice):
        return choice
    if choice.type == "allowed_tools":
        tools = [{"function": {"name": tool.name}} for tool in choice.tools or [] if tool.name]
        return {"type": choice.type, "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return {"type": "function", "function": {"name": choice.name or choice.type}}


def _messages(items: list[_Item]) -> list[Json]:
    messages: list[Json] = []

    def assistant(*, fresh: bool = False) -> Json:
        """The thinking, text and calls of one turn are items of their own."""
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.type == "message" and item.role == "assistant":
            assistant(fresh=bool(messages and messages[-1].get("content")))["content"] += _parts(item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": _parts(item.content)})
        elif item.type == "reasoning":
            assistant(fresh=True)["reasoning_content"] = "\n".join(
                p["text"] for p in _parts(item.content or item.summary)
            )
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else json.dumps({"input": item.input})
            function = {"name": _flat_name(item.name, item.namespace), "arguments": arguments}
            assistant()["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
        elif not item.type.endswith("_search_call"):  # what a hosted tool did for another model
            raise RequestError(f"An item of type '{item.type}' is not supported.", "input")
    return messages


def _parts(content: str | list[_Part] | None) -> list[Json]:
    return [
        {
            "type": "image_url"
            if part.type == "input_image"
            else "text"
            if part.type.endswith(("text", "refusal"))
            else part.type
        }
        | {"text": part.text or part.refusal, "image_url": part.image_url}
        for part in (content if isinstance(content, list) else [_Part("text", content or "")])
    ]
