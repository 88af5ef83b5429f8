"""What the chat layer needs of an engine, whether that is in this process or in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ovserve.errors import EngineError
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


# Called on another thread, so it must not block. Nothing follows an error or a finish reason.
Deliver = Callable[[Sampled | EngineError], None]
# Frees a sequence before the next step. A finished one is left alone.
Cancel = Callable[[], None]


class TokenEngine(Protocol):
    """Safe to call from any thread."""

    context_length: int

    @property
    def alive(self) -> bool: ...

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Cancel:
        """Start reply number `index`. The prompt must be of real tokens, and shorter than the context."""

    def close(self) -> None: ...
