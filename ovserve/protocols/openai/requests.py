"""Reads the bodies of OpenAI's requests."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ovserve.errors import RequestError
from ovserve.request import Chat, Options, parse

_MAX_CHOICES = 1024
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions

# Ignoring these would give a reply that isn't what was asked for. Each has the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "modalities": (["text"],),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Envelope(Struct):
    """The fields that concern the exchange rather than the generation."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatFields(Struct):
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None


class CompletionFields(Struct):
    prompt: str | list[str | int | list[int]]
    n: int | None = None


def read_chat(body: dict[str, Any]) -> tuple[Envelope, Chat, dict[str, Any]]:
    envelope, chat, fields = _envelope(body), parse(body, Chat), parse(body, ChatFields)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    options = sampling_options(body) | {
        "max_tokens": fields.max_completion_tokens or body.get("max_tokens"),
        "logprobs": (fields.top_logprobs or 0) if fields.logprobs else None,
    }
    return envelope, chat, options


def read_completion(body: dict[str, Any]) -> tuple[Envelope, list[Any], dict[str, Any]]:
    return _envelope(body), _prompts(body), {"max_tokens": _COMPLETION_MAX_TOKENS} | sampling_options(body)


def _envelope(body: dict[str, Any]) -> Envelope:
    for field, neutral in _UNSUPPORTED.items():
        if body.get(field) not in (None, *neutral):
            raise RequestError(f"`{field}` is not supported.", field)
    return parse(body, Envelope)


def _prompts(body: dict[str, Any]) -> list[Any]:
    """One prompt or several, each as text or as token ids."""
    fields = parse(body, CompletionFields)
    prompt = fields.prompt
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("`prompt` mixes token ids with whole prompts.", "prompt")
    if len(prompt) * (fields.n or 1) > _MAX_CHOICES:
        raise RequestError(f"A request may ask for at most {_MAX_CHOICES} completions.", "prompt")
    return prompt


def sampling_options(body: dict[str, Any]) -> dict[str, Any]:
    return {name: body[name] for name in Options.__struct_fields__ if body.get(name) is not None}
