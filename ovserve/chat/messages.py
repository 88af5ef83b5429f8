"""Brings OpenAI-style messages into the one shape that every template takes."""

from typing import Any, Literal

from msgspec import Struct

from ovserve.errors import RequestError
from ovserve.request import parse


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Messages(Struct):
    messages: list[_Message]


def normalise(messages: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [_normalise(message) for message in parse({"messages": messages}, _Messages).messages]


def _normalise(message: _Message) -> dict[str, str]:
    if message.tool_calls or message.role == "tool":
        raise RequestError("Tool calls are not supported.", "messages")
    content = message.content or ""
    if isinstance(content, list):
        if other := next((part.type for part in content if part.type != "text"), None):
            raise RequestError(f"Content of type '{other}' is not supported; send text.", "messages")
        # Joined here, or a control token could be spelled across two parts.
        content = "".join(part.text for part in content)
    normalised = {"role": "system" if message.role == "developer" else message.role, "content": content}
    if message.reasoning_content is not None:
        normalised["reasoning_content"] = message.reasoning_content
    return normalised
