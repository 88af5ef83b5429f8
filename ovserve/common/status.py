"""How an engine is doing, for its supervisor and for metrics."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct


class Status(Struct, frozen=True):
    step_seconds: float = 0  # how long the oldest unfinished step has taken, over its allowance
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0
    faulted: bool = False  # a step has failed, which may have left the device unusable
    leaks: int = 0  # of KV blocks and state slots, when it was last idle
    computed: int = 0  # tokens, since loading
    drafted: int = 0  # speculative tokens
    accepted: int = 0


class StepClock:
    """Times whatever a request may wait for, on any thread. A thread has one step at a time."""

    def __init__(self) -> None:
        self._steps: dict[int, tuple[float, float]] = {}  # the start and the allowance, by thread

    @contextmanager
    def step(self, allowance: float = 1) -> Iterator[None]:
        """This step may take `allowance` times as long as others."""
        self._steps[threading.get_ident()] = time.monotonic(), allowance
        try:
            yield
        finally:
            del self._steps[threading.get_ident()]

    def restart(self) -> None:
        """This thread's step has finished one of its parts."""
        if step := self._steps.get(threading.get_ident()):
            self._steps[threading.get_ident()] = time.monotonic(), step[1]

    @property
    def steps(self) -> int:
        return len(self._steps)

    @property
    def seconds(self) -> float:
        steps = list(self._steps.values())
        return max(((time.monotonic() - start) / allowance for start, allowance in steps), default=0)
