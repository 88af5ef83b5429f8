"""What the chat layer needs of an engine, whether that is in this process or in a worker."""

import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ovserve.common.constraint import Constraint
from ovserve.common.request import FinishReason, SamplingParams
from ovserve.common.status import Status
from ovserve.errors import EngineError, ModelError, RequestError


@dataclass(frozen=True)
class Image:
    start: int  # its first token in the prompt
    rows: int  # of tokens
    columns: int
    digest: bytes  # of its size and pixels
    pixels: bytes = field(repr=False, compare=False)  # RGB

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True)
class ThinkingBudget:
    """Once the thinking has this many `tokens`, `closing` is forced."""

    tokens: int
    begun: bool  # by the prompt; otherwise by `start_token`
    start_token: int
    end_tokens: tuple[int, ...]  # the model itself ends it with one of these
    closing: tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: tuple[Image, ...] = ()
    boundaries: tuple[int, ...] = ()  # prefix lengths that later prompts are likely to share, for the prefix cache
    constraint: Constraint | None = None
    thinking_budget: ThinkingBudget | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences of tokens that the reply may not contain
    request: int = 0  # the sequences of one request share one turn at the model; 0 is a request of its own


@dataclass(frozen=True)
class Choice:
    """A token with its logprob, and the top logprobs at its position."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    rank: int = 0  # from 1, for a token of the prompt


@dataclass(frozen=True)
class Sampled:
    choice: Choice
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # of the prompt
    prompt_logprobs: tuple[Choice, ...] = ()  # with the first token: those of the prompt's tokens but its first


Event = Sampled | EngineError | RequestError
# Called on another thread, so it must not block. Nothing follows an error or a finish reason.
Deliver = Callable[[Event], None]
# Frees a sequence before the next step. A finished one is left alone.
Cancel = Callable[[], object]


class TokenEngine(Protocol):
    context_length: int
    lacks: frozenset[str]  # the options that it can't honour

    def submit(self, prompt: Prompt, options: SamplingParams, index: int, deliver: Deliver) -> Cancel:
        """Start reply number `index`. The prompt must be of real tokens, and shorter than the context."""

    def close(self) -> None: ...


class LocalEngine(TokenEngine, Protocol):
    """One in this process. It is safe to call from any thread."""

    def status(self) -> Status: ...


def warm_up(engine: LocalEngine, folder: Path) -> None:
    """The first step compiles what is left, and shows a broken model now rather than to a client."""
    first: queue.SimpleQueue[Event] = queue.SimpleQueue()
    engine.submit(Prompt([0]), SamplingParams(max_tokens=1), 0, first.put)
    if isinstance(event := first.get(), Exception):
        engine.close()
        raise ModelError(f"{folder} loaded, but can't run: {event}")
