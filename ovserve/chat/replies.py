"""The one event stream, which every interface translates from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ovserve.common.request import FinishReason


@dataclass(frozen=True)
class Logprob:
    token: int
    bytes: bytes
    logprob: float | None  # a prompt's first token has none
    alternatives: tuple["Logprob", ...] = ()
    rank: int = 0  # from 1, for a token of the prompt

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int = 0  # of the prompt


@dataclass
class CallDelta:
    """The next piece of a reply's tool call number `index`. Only its first has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless the reply was cut off in it


@dataclass
class Delta:
    """The next piece of reply number `index`. Only the very last delta of a request has the usage."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    tool_calls: list[CallDelta] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the reply
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # in a reply's first delta

    @property
    def is_silent(self) -> bool:
        """A client has nothing to learn from it, as when its token is held back."""
        logprobs = self.logprobs or self.prompt_logprobs
        return not (self.text or self.reasoning or self.tool_calls or logprobs or self.finish_reason)


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tokens: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    tool_calls: list[ToolCall]
    stop_string: str | None
    prompt_logprobs: list[Logprob]

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's shape, to be sent back in the next turn."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        message = {"role": "assistant", "content": None if calls and not self.text else self.text}
        return message | {
            key: value for key, value in (("reasoning_content", self.reasoning), ("tool_calls", calls)) if value
        }


@dataclass(frozen=True)
class Completion(Reply):
    """The first reply, with all `n` of them in `choices`."""

    choices: list[Reply]
    usage: Usage


def collect(deltas: Iterable[Delta]) -> Completion:
    """Join a whole stream, so that streamed and unstreamed replies can't differ."""
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    choices = [
        Reply(
            text="".join(part.text for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            tokens=[token for part in parts for token in part.tokens],
            logprobs=[logprob for part in parts for logprob in part.logprobs],
            finish_reason=parts[-1].finish_reason,
            tool_calls=join_calls(call for part in parts for call in part.tool_calls),
            stop_string=parts[-1].stop_string,
            prompt_logprobs=[logprob for part in parts for logprob in part.prompt_logprobs],
        )
        for _, parts in sorted(by_index.items())
    ]
    assert delta.usage is not None
    return Completion(**vars(choices[0]), choices=choices, usage=delta.usage)


def join_calls(pieces: Iterable[CallDelta]) -> list[ToolCall]:
    runs = [list(run) for _, run in groupby(pieces, lambda piece: piece.index)]
    return [ToolCall(run[0].id, run[0].name, "".join(piece.arguments for piece in run)) for run in runs]
