"""How an engine is doing, for its supervisor and for metrics."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct


class Status(Struct, frozen=True):
    step_seconds: float = 0  # how long the oldest unfinished step has taken
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0
    faulted: bool = False  # a step has failed, which may have left the device unusable
    leaks: int = 0  # of blocks and rows, when it was last idle
    computed: int = 0  # tokens, since loading
    drafted: int = 0
    accepted: int = 0


class StepClock:
    def __init__(self) -> None:
        self._starts: dict[int, float] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        self._starts[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._starts[threading.get_ident()]

    @property
    def steps(self) -> int:
        return len(self._starts)

    @property
    def seconds(self) -> float:
        starts = list(self._starts.values())
        return time.monotonic() - min(starts) if starts else 0
