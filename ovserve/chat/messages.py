"""Brings the message lists that clients send into the one shape that every template takes."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ovserve.errors import RequestError
from ovserve.request import MAX_MESSAGES, parse

# Claude Code starts its system prompt with a line that changes in every request, and would defeat the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class _Url(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | _Url | None = None
    image: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class SentMessages(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


@dataclass(frozen=True)
class ImageSource:
    url: str  # or bare base64


@dataclass
class Message:
    role: str
    parts: list[str | ImageSource]
    reasoning: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape, with their arguments decoded

    def extend(self, parts: list[str | ImageSource]) -> None:
        self.parts += ["\n\n", *parts] if any(self.parts) and any(parts) else parts

    def for_template(self) -> dict[str, Any]:
        # Texts are joined here, or a control token could be spelled across two of them.
        content: list[dict[str, str]] = []
        for is_text, run in groupby(self.parts, lambda part: isinstance(part, str)):
            parts = list(run)
            content += (
                [{"type": "text", "text": "".join(map(str, parts))}] if is_text else [{"type": "image"} for _ in parts]
            )
        plain = all("text" in part for part in content)
        message = {"role": self.role, "content": "".join(part["text"] for part in content) if plain else content}
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.calls or None}
        return message | {name: value for name, value in optional.items() if value is not None}


def normalise(sent: list[dict[str, Any]]) -> list[Message]:
    """At most one system message, which is first; a user's message after it; and results in their calls' order."""
    messages: list[Message] = []
    stands_in = False  # the last message is a late system message, in a user's place
    for message in _in_call_order(parse({"messages": sent}, SentMessages).messages):
        role, parts = "system" if message.role == "developer" else message.role, _parts(message)
        last = messages[-1].role if messages else None
        # A late system message stays where it is, since moving it to the top would spoil the cache.
        if (role == "system" and last not in (None, "assistant")) or (role == "user" and stands_in):
            messages[-1].extend(parts)
            stands_in &= role == "system"
        else:
            stands_in = role == "system" and last is not None
            calls = [_call(call) for call in message.tool_calls or []]
            reasoning = message.reasoning if message.reasoning_content is None else message.reasoning_content
            messages.append(Message("user" if stands_in else role, parts, reasoning, calls))
    if all(message.role != "user" for message in messages):
        messages.insert(messages[0].role == "system", Message("user", []))
    return messages


def _in_call_order(messages: list[_Message]) -> list[_Message]:
    """Templates don't write ids, so only its place tells which call a result is for."""
    ordered: list[_Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls or [] if is_result and ordered else []
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id, len(places)))
    return ordered


def _parts(message: _Message) -> list[str | ImageSource]:
    parts: list[str | ImageSource] = []
    for part in message.content if isinstance(message.content, list) else [_Part("text", message.content or "")]:
        if part.type in ("text", "refusal"):
            parts.append(_BILLING_LINE.sub("", part.text) if message.role == "system" else part.text or part.refusal)
        elif part.type not in ("image_url", "image"):
            raise RequestError(f"Content of type '{part.type}' is not supported; send text or images.", "messages")
        elif message.role not in ("user", "tool"):
            raise RequestError(f"A message from the {message.role} can't hold an image.", "messages")
        else:
            source = part.image_url or part.image or ""
            parts.append(ImageSource(source if isinstance(source, str) else source.url))
    return parts


def _call(call: _Call) -> dict[str, Any]:
    arguments = decode_arguments(call.function.arguments)
    if arguments is None:  # as after a call that was cut off, which must not end the whole chat
        arguments = {"input": call.function.arguments}
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def decode_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any] | None:
    """None if they aren't a JSON object."""
    with suppress(msgspec.DecodeError, RecursionError):
        return (
            msgspec.json.decode(arguments, type=dict)
            if arguments and isinstance(arguments, str)
            else dict(arguments or {})
        )
    return None


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that doesn't write calls as Qwen's do."""
    written: list[Message] = []
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = '<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>'
        written.append(Message("system", [f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"]))
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.calls]
        parts = [*message.parts, *(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)]
        role = "user" if message.role == "tool" else message.role
        parts = ["<tool_response>\n", *parts, "\n</tool_response>"] if message.role == "tool" else parts
        if written and written[-1].role == role and message.role in ("system", "tool"):
            written[-1].extend(parts)
        else:
            written.append(Message(role, parts, message.reasoning))
    return written
