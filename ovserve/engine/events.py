"""What the chat layer needs of an engine, whether that is in this process or in a worker."""

import queue
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ovserve.engine.status import Status
from ovserve.errors import EngineError, ModelError
from ovserve.request import FinishReason, Options


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Sampled:
    choice: Choice
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # of the prompt


# Called on another thread, so it must not block. Nothing follows an error or a finish reason.
Deliver = Callable[[Sampled | EngineError], None]
# Frees a sequence before the next step. A finished one is left alone.
Cancel = Callable[[], None]


class TokenEngine(Protocol):
    context_length: int
    lacks: frozenset[str]  # the options that it can't honour

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Cancel:
        """Start reply number `index`. The prompt must be of real tokens, and shorter than the context."""

    def close(self) -> None: ...


class LocalEngine(TokenEngine, Protocol):
    """One in this process. It is safe to call from any thread."""

    def status(self) -> Status: ...


def warm_up(engine: LocalEngine, folder: Path) -> None:
    """The first step compiles what is left, and shows a broken model now rather than to a client."""
    first: queue.SimpleQueue[Sampled | EngineError] = queue.SimpleQueue()
    engine.submit([0], Options(max_tokens=1), 0, first.put)
    if isinstance(event := first.get(), EngineError):
        engine.close()
        raise ModelError(f"{folder} loaded, but can't run: {event}")
