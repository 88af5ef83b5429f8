"""Reads the bodies of OpenAI's requests."""

from typing import Any

from msgspec import Struct

from ovserve.common.request import Alternatives, Chat, Count, parse
from ovserve.errors import RequestError
from ovserve.protocols.fields import read_fields
from ovserve.protocols.http import Json

_MAX_CHOICES = 1024
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
_CONVERSATION = ("messages", "tools", "tool_choice")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Envelope(Struct):
    """The fields that concern the exchange rather than the generation."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatFields(Struct):
    """A chat's own spellings, for the description of the API."""

    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None


class CompletionFields(Struct):
    prompt: str | list[str | int | list[int]]


def read_chat(body: Json) -> tuple[Envelope, Chat, Json]:
    envelope, fields = parse(body, Envelope), read_fields(body, _CONVERSATION, ("echo", "suffix"))
    chat = fields.chat(**{name: body.get(name) for name in _CONVERSATION})
    return envelope, chat, _streamable(envelope, fields.options)


def read_completion(body: Json) -> tuple[Envelope, list[Any], Json]:
    envelope, options = parse(body, Envelope), read_fields(body, ("prompt",)).options
    prompts, replies = _prompts(body), options.get("n")
    if len(prompts) > 1 and len(prompts) * (replies if isinstance(replies, int) else 1) > _MAX_CHOICES:
        raise RequestError(f"A request may ask for at most {_MAX_CHOICES} completions.", "prompt")
    return envelope, prompts, {"max_tokens": _COMPLETION_MAX_TOKENS} | _streamable(envelope, options)


def _streamable(envelope: Envelope, options: Json) -> Json:
    if envelope.stream and options.get("prompt_logprobs") is not None:
        raise RequestError("`prompt_logprobs` has no place in a stream; use `echo` with `logprobs`.", "prompt_logprobs")
    return options


def _prompts(body: Json) -> list[Any]:
    """One prompt or several, each as text or as token ids."""
    prompt = parse({name: body[name] for name in body.keys() & {"prompt"}}, CompletionFields).prompt
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("`prompt` mixes token ids with whole prompts.", "prompt")
    return prompt
