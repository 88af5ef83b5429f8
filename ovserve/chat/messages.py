"""Messages, in the one shape that every template takes."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from ovserve.common.json_text import decode_json
from ovserve.errors import RequestError


@dataclass(frozen=True)
class ImageSource:
    url: str  # or bare base64


@dataclass
class Message:
    role: str
    parts: list[str | ImageSource]
    reasoning: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape, with their arguments decoded
    answers: str | None = None  # the id of the call whose result it is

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


def decode_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any] | None:
    """None if they aren't a JSON object."""
    with suppress(msgspec.DecodeError, RecursionError, RequestError):
        return decode_json(arguments, dict) if arguments and isinstance(arguments, str) else dict(arguments or {})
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
