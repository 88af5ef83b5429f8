"""Messages, in the one shape that every template takes."""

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
    tool_call_id: str | None = None  # of the call whose result it is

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
