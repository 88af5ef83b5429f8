"""Other servers' ways to ask for what ovserve does. Each function turns one field's value into fields of ours."""

import secrets
from collections.abc import Callable
from typing import Any, get_args

import msgspec
from msgspec import Struct

from ovserve.common.json_text import decode_json
from ovserve.common.request import Effort, parse
from ovserve.errors import RequestError
from ovserve.protocols.http import Json

_ON, _OFF = ("on", "true", "enabled", "enable"), ("off", "false", "disabled", "disable")
# In llama.cpp's default order, each with the options that turn it off.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {},
    "top_n_sigma": {},
    "top_k": {"top_k": 0},
    "tfs_z": {},
    "typ_p": {},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {},
    "temperature": {"temperature": 1},
    "infill": {},
}


class _Thinking(Struct):
    """Anthropic's `thinking`, and the `reasoning` of OpenAI and OpenRouter."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


def thinking(value: Any) -> Json:
    if isinstance(value, bool):
        return {"think": value}
    if isinstance(value, str):
        if value in get_args(Effort):
            return {"reasoning_effort": value}
        if (word := value.lower()) not in (*_ON, *_OFF, "default", "auto", ""):
            raise RequestError(f"Expected true, false, or one of {', '.join(get_args(Effort))}.")
        return {"think": word in _ON} if word in (*_ON, *_OFF) else {}
    sent = parse(value, _Thinking)
    budget = sent.max_tokens if sent.budget_tokens is None else sent.budget_tokens
    switch = sent.type != "disabled" if sent.type else sent.enabled
    switch = True if switch is None and budget else switch
    fields = ({} if switch is None else {"think": switch}) | ({"include_reasoning": False} if sent.exclude else {})
    return fields | thinking(sent.effort or "") | ({} if budget is None else thinking_budget(budget))


def thinking_budget(value: Any) -> Json:
    budget = parse(value, int)
    return {"thinking_budget": None if budget < 0 else budget}


def reasoning_format(value: Any) -> Json:
    if value not in ("auto", "deepseek", "parsed", "hidden"):
        raise RequestError("The thinking always comes apart from the answer.")
    return {"include_reasoning": False} if value == "hidden" else {}


def json_schema(value: Any) -> Json:
    try:
        schema = decode_json(value, object) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"Expected a JSON schema: {error}.") from error
    return {"response_format": {"type": "json_schema", "schema": parse(schema, Json)}}


def regex(value: Any) -> Json:
    return {"response_format": {"type": "regex", "regex": parse(value, str)}}


def choice(value: Any) -> Json:
    return {"response_format": {"type": "choice", "choice": parse(value, list[str])}}


def grammar(value: Any) -> Json:
    return {"response_format": {"type": "grammar", "grammar": value}} if parse(value, str) else {}


def ollama_format(value: Any) -> Json:
    if isinstance(value, str) and value not in ("json", ""):
        raise RequestError('Expected "json" or a JSON schema.')
    return {"response_format": {"type": "json_object"}} if value == "json" else json_schema(value) if value else {}


def structured_outputs(value: Any) -> Json:
    kinds: dict[str, Callable[[Any], Json]] = {
        "json": json_schema,
        "regex": regex,
        "choice": choice,
        "grammar": grammar,
    }
    kinds["json_object"] = lambda _: {"response_format": {"type": "json_object"}}
    # The others are hints about white space, which vLLM's own backends take or leave.
    asked = {
        kind: each
        for kind, each in parse(value, Json).items()
        if each is not None and each is not False and not kind.startswith(("disable_", "whitespace_", "_"))
    }
    if len(asked) > 1 or not asked.keys() <= kinds.keys():
        raise RequestError(f"Expected one of {', '.join(kinds)}.")
    return next((kinds[kind](each) for kind, each in asked.items()), {})


def logit_bias(value: Any) -> Json:
    """llama.cpp also takes pairs, and false for a ban."""
    pairs = value.items() if isinstance(value, dict) else parse(value, list[tuple[int, float | bool]])
    return {"logit_bias": {token: -100 if bias is False else bias for token, bias in pairs}}


def samplers(value: Any) -> Json:
    """Those that are left out are off. Its sampler for infill keeps little but the likeliest token."""
    names = [{"typical_p": "typ_p", "temp": "temperature"}.get(name, name) for name in parse(value, list[str])]
    if names != [name for name in _SAMPLERS if name in names]:
        raise RequestError(f"The order can't be changed from {', '.join(_SAMPLERS)}.")
    off = {option: each for name in _SAMPLERS.keys() - names for option, each in _SAMPLERS[name].items()}
    return off | ({"temperature": 0} if "infill" in names else {}) if names else {}


def do_sample(value: Any) -> Json:
    return {} if parse(value, bool) else {"temperature": 0}


def cache_prompt(value: Any) -> Json:
    return {} if parse(value, bool) else {"cache_salt": secrets.token_hex(16)}
