"""Reads Ollama's requests."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.common.request import MAX_MESSAGES, Alternatives
from ovserve.errors import RequestError
from ovserve.protocols.fields import read_fields
from ovserve.protocols.http import Json

_OWN = ("messages", "tools", "tool_choice", "prompt", "system", "images", "raw")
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
    tool_call_id: str | None = None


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
    suffix: str | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads the model."""
        return not (self.messages or self.prompt or self.images or self.suffix)

    def prepare(self, model: LoadedModel, body: Json) -> Generation:
        """`body` is all that was sent, with any fields that Ollama itself doesn't have."""
        fields = read_fields(body, _OWN, ("n", "echo", "prompt_logprobs"))
        if fields.options.get("suffix") or (self.prompt and not self.images and (self.raw or not model.chats)):
            if self.messages or self.images:
                raise RequestError("`suffix` and `raw` are for a prompt of text alone.", "suffix")
            return model.complete([self.prompt or ""], fields.options)
        messages = self.messages or [_Message("system", self.system)] * bool(self.system) + [
            _Message("user", self.prompt, None, self.images)
        ]
        continues = messages[-1].role.lower() == "assistant" and not messages[-1].tool_calls
        chat = fields.chat(
            messages=list(map(_message, messages)),
            tools=self.tools,
            tool_choice=body.get("tool_choice"),
            continue_final_message=continues or None,
        )
        return model.chat(chat, fields.options)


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
        "tool_call_id": message.tool_call_id,
    }
