"""The one event stream, which every interface translates from."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ovserve.request import FinishReason


@dataclass(frozen=True)
class Logprob:
    token: int
    bytes: bytes
    logprob: float
    alternatives: tuple["Logprob", ...] = ()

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
class Delta:
    """The next piece of reply number `index`. Only the very last delta of a request has the usage."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tokens: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None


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
        )
        for _, parts in sorted(by_index.items())
    ]
    assert delta.usage is not None
    return Completion(**vars(choices[0]), choices=choices, usage=delta.usage)
