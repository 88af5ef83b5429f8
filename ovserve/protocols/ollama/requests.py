"""Reads Ollama's requests."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.errors import RequestError
from ovserve.protocols.http import Json
from ovserve.request import MAX_MESSAGES, Chat, parse

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_SPAN = r"(\d+(?:\.\d*)?)(ms|s|m|h|)"


class Named(Struct):
    model: str | None = None
    name: str | None = None  # as older clients have it
    stream: bool | None = None
    keep_alive: float | str | None = None

    @property
    def reference(self) -> str:
        """Ollama's `name:latest` and `name:2` are our `name` and `name@2`."""
        name = re.sub(r"^(https://)?(hf|huggingface)\.co/|:latest$", "", self.model or self.name or "")
        return re.sub(r":(\d+)$", r"@\1", name)

    @property
    def keep_seconds(self) -> float | None:
        """A negative time is for ever."""
        text = str(self.keep_alive)
        if isinstance(self.keep_alive, str) and not re.fullmatch(rf"-?(?:{_SPAN})(?:{_SPAN}){{0,3}}", text[:40]):
            raise RequestError("`keep_alive` must be a number of seconds, or a time such as 5m.", "keep_alive")
        if not isinstance(self.keep_alive, str):
            return float("inf") if (self.keep_alive or 0) < 0 else self.keep_alive
        return (
            float("inf")
            if text[0] == "-"
            else sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_SPAN, text[:40]))
        )


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Json] | None = None


class Generating(Named):
    """The fields of /api/chat and of /api/generate."""

    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] | None = None
    tools: list[Json] | None = None
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    think: bool | str | None = None
    format: str | Json | None = None
    options: Json | None = None
    cache_salt: str | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads the model."""
        return not (self.messages or self.prompt or self.images)

    def prepare(self, model: LoadedModel) -> Generation:
        if other := next((name for name in ("suffix", "template", "context") if getattr(self, name)), None):
            raise RequestError(f"`{other}` is not supported.", other)
        if self.prompt and not self.images and (self.raw or not model.chats):
            return model.complete([self.prompt], self._options())
        messages = self.messages or [_Message("system", self.system)] * bool(self.system) + [
            _Message("user", self.prompt, None, self.images)
        ]
        chat = {
            "messages": list(map(_message, messages)),
            "tools": self.tools,
            "reasoning_effort": {True: "high", False: "none"}.get(self.think)
            if isinstance(self.think, bool)
            else self.think,
            "continue_final_message": messages[-1].role == "assistant" and not messages[-1].tool_calls,
        }
        return model.chat(parse(chat, Chat), self._options())

    def _options(self) -> Json:
        """Those that size Ollama's own runner, such as `num_ctx`, mean nothing here."""
        given = self.options or {}
        options = {name: given.get(name) for name in _SAME_NAMES}
        options |= {"repetition_penalty": given.get("repeat_penalty") or None, "cache_salt": self.cache_salt}
        options |= {
            ours: _unless_negative(given.get(theirs))
            for ours, theirs in (("max_tokens", "num_predict"), ("seed", "seed"))
        }
        if self.format:
            if self.format != "json" and isinstance(self.format, str):
                raise RequestError('`format` must be "json" or a JSON schema.', "format")
            options["response_format"] = {
                "type": "json_object",
                "schema": None if self.format == "json" else self.format,
            }
        return options


def _unless_negative(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _message(message: _Message) -> Json:
    parts = [
        *({"type": "image", "image": image} for image in message.images or []),
        {"type": "text", "text": message.content or ""},
    ]
    return {
        "role": message.role,
        "content": parts,
        "reasoning_content": message.thinking,
        "tool_calls": message.tool_calls,
    }
