"""The one request type, which every interface translates into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ovserve.common.sampling import Sampling
from ovserve.errors import RequestError

T = TypeVar("T")
GREEDY_BELOW = 1e-5  # temperature
MAX_MESSAGES, MAX_TOOLS = 10_000, 1024
_MAX_DEPTH = 100
TOO_DEEP = f"A request may be nested at most {_MAX_DEPTH} deep."
FinishReason = Literal["stop", "length", "tool_calls"]
StopString = Annotated[str, Meta(max_length=1024)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]


class SamplingParams(Sampling, frozen=True, forbid_unknown_fields=True):
    """How to generate. The model's own sampling settings replace these defaults."""

    max_tokens: Count | None = None  # 0 only prefills the prompt
    min_tokens: Count = 0
    thinking_budget: Count | None = None
    repetition_window: Count | None = None  # how many of the latest tokens the penalties look at
    bad_words: Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=64)], ...], Meta(max_length=256)] = ()
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = msgspec.field(default_factory=dict)
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    echo: bool = False  # a completion starts with its prompt
    suffix: str | None = None  # a completion fills in what comes before this
    add_special_tokens: bool = True  # a completion's text gets the tokenizer's first token
    include_reasoning: bool = True
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    ignore_eos: bool = False
    response_format: dict[str, Any] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""  # requests share cached work only if this is the same

    def __post_init__(self) -> None:
        _check_depth(self.response_format, "response_format")

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.stop,) if isinstance(self.stop, str) else self.stop))


@dataclass(frozen=True)
class Implied:
    """The value of an option that the client didn't send. An engine that lacks the option does without it."""

    value: Any


class Chat(Struct, frozen=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None  # the last message, an assistant's, is the start of the reply
    add_generation_prompt: bool | None = None

    def __post_init__(self) -> None:
        for name in ("messages", "tools", "tool_choice", "chat_template_kwargs"):
            _check_depth(getattr(self, name), name)


def parse(value: Any, kind: type[T]) -> T:
    """Check users' data against a type."""
    try:
        # JSON has only strings for keys, and `logit_bias` has numbers there.
        return msgspec.convert(msgspec.to_builtins(value, str_keys=True, enc_hook=_plain), kind, str_keys=True)
    except RecursionError as error:
        raise RequestError(TOO_DEEP) from error
    except (msgspec.ValidationError, TypeError) as error:
        if isinstance(error.__cause__, RequestError):
            raise error.__cause__ from None
        field = re.search(r"at (?:`key` in )?`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`$", str(error))
        raise RequestError(f"{str(error).replace('`$.', '`')}.", field and field[1]) from error


def _check_depth(value: Any, field: str) -> None:
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise RequestError(f"`{field}` may be nested at most {_MAX_DEPTH} deep.", field)


def _plain(value: Any) -> Any:
    if isinstance(value, Path):  # only a program can name a file this way, never a client
        return value.read_bytes()
    if not hasattr(value, "tolist"):  # as NumPy's arrays and numbers have
        raise TypeError(f"A value of type {type(value).__name__} can't be part of a request")
    return value.tolist()


def parse_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> SamplingParams:
    """None leaves an option at its default."""
    return parse({**defaults, **{name: value for name, value in given.items() if value is not None}}, SamplingParams)
