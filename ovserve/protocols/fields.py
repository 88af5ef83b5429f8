"""Reads a request's options by the table of fields, in the same way for every protocol."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ovserve.common.request import Alternatives, Chat, Implied, SamplingParams, parse
from ovserve.errors import RequestError
from ovserve.protocols.field_table import FIELDS, TEMPLATE_FIELDS, RouteSpecific, Supported, Unsupported
from ovserve.protocols.http import Json

_KINDS = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
_KINDS |= {"logprobs": Alternatives | bool, "top_logprobs": Alternatives}
_ORDER = {name: place for place, name in enumerate(FIELDS)}
# The values by which llama.cpp's and Ollama's clients leave an option unset.
_UNSET = {
    "max_tokens": (-1, -2),
    "seed": (-1,),
    "repetition_window": (-1,),
    "repetition_penalty": (0,),
    "suffix": ("",),
}
# Those servers penalise only so many of the latest tokens, unless they are told otherwise.
_LLAMA_CPP_WINDOW = 64
NO_LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs")


@dataclass(frozen=True)
class Fields:
    options: Json
    template: Json  # the fields of `Chat` that say how its messages are to be written
    thinks: bool | None

    def chat(self, **fields: Any) -> Chat:
        """None leaves a field as it is."""
        return parse(self.template | {name: value for name, value in fields.items() if value is not None}, Chat)


def read_fields(body: Json, own: Collection[str], lacks: Collection[str] = ()) -> Fields:
    """The route reads its `own` fields itself, and its replies have no place for the options that it `lacks`."""
    found: Json = {}
    for name, value in _sent(body, own):
        fields = _translate(name, value)
        if any(key in lacks and _asks_for_something(key, each) for key, each in fields.items()):
            raise RequestError(f"`{name}` is not supported on this route.", name)
        earlier = found.get("response_format")
        if earlier not in (None, {"type": "text"}) and fields.get("response_format", earlier) != earlier:
            raise RequestError(f"`{name}` asks for a second format; a reply can have only one.", name)
        if name == "repeat_penalty" and fields["repetition_penalty"] not in (None, 1):
            found["repetition_window"] = Implied(_LLAMA_CPP_WINDOW)
        found |= fields
        if fields.get("think") is False:  # so that no other spelling turns it on again
            found["never_think"] = True
    template = {name: found.pop(name) for name in TEMPLATE_FIELDS if name in found}
    thinks = _settle_thinking(found, template)
    return Fields(found | {"logprobs": _alternatives(found)}, template, thinks)


def _sent(body: Json, own: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Ollama nests its options, and some clients nest theirs under the name of the SDKs' argument."""
    sent = {name: value for name, value in body.items() if name in FIELDS and name not in own and value is not None}
    for nest in ("options", "extra_body"):
        if not isinstance(inner := body.get(nest) or {}, dict):
            raise RequestError(f"`{nest}` must be an object.", nest)
        known = (name for name in inner.keys() & FIELDS.keys() if not isinstance(FIELDS[name], RouteSpecific))
        sent = {name: inner[name] for name in known if inner[name] is not None} | sent
    return ((name, sent[name]) for name in sorted(sent, key=_ORDER.__getitem__))


def _translate(name: str, value: Any) -> Json:
    match FIELDS[name]:
        case RouteSpecific() if value and value not in ("auto", "none", -1):
            raise RequestError(f"`{name}` is not supported on this route.", name)
        case Unsupported(neutral, advice) if value and value not in neutral:
            raise RequestError(f"`{name}` is not supported{'; ' * bool(advice)}{advice}.", name)
        case Supported(target):
            # JavaScript and Go have one kind of number.
            value = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            try:
                return _renamed(name, target, value) if isinstance(target, str) else target(value)
            except RequestError as error:
                raise RequestError(f"`{name}`: {error}", name) from error
    return {}


def _renamed(name: str, target: str, value: Any) -> Json:
    if value in _UNSET.get(target, ()) and not isinstance(value, bool):
        return {target: None}
    # The others are checked later under the name that they were sent with.
    checked_here = name != target or target in ("logprobs", "top_logprobs")
    return {target: parse(value, _KINDS[target]) if checked_here else value} if value or name != "n_probs" else {}


def _asks_for_something(option: str, value: Any) -> bool:
    return value is not None and value is not False and value != {"n": 1, "top_logprobs": 0}.get(option)


def _settle_thinking(found: Json, template: Json) -> bool | None:
    """Any spelling that turns it off wins. The template's own variables are left to override the others."""
    variables = template.get("chat_template_kwargs")
    if isinstance(variables, dict) and "thinking_budget" not in found and variables.get("thinking_budget") is not None:
        found |= _translate("thinking_budget", variables["thinking_budget"])
    on, effort = found.pop("think", None), found.pop("reasoning_effort", None)
    if found.pop("never_think", False) or found.get("thinking_budget") == 0 or effort in ("none", "minimal"):
        template["reasoning_effort"] = "none"
        return False
    if effort:
        template["reasoning_effort"] = effort
    elif on and isinstance(variables, dict | None) and not {"thinking", "enable_thinking"} & (variables or {}).keys():
        template["chat_template_kwargs"] = (variables or {}) | {"enable_thinking": True}
    return True if effort or on else None


def _alternatives(found: Json) -> int | None:
    """`logprobs` is a switch beside `top_logprobs` in a chat, and the number itself in a completion."""
    logprobs, top = found.get("logprobs"), found.pop("top_logprobs", 0)
    if logprobs is None or logprobs is False:
        if top:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return None
    return int(top if logprobs is True else max(logprobs, top))
