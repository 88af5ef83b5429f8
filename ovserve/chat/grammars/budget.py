"""Bounds the time, and so the memory, that the schemas of one request may take."""

from collections.abc import Callable

_LIGHT_STEPS = 150_000


class TooComplex(Exception):
    pass


class WorkBudget:
    """A step is about a microsecond. `on_heavy` is called once it has taken more than an ordinary request does."""

    def __init__(self, steps: int, on_heavy: Callable[[], None] = lambda: None) -> None:
        self.steps, self._on_heavy, self._spent = steps, on_heavy, 0

    def spend(self, steps: int) -> None:
        before, self._spent = self._spent, self._spent + steps
        if self._spent > self.steps:
            raise TooComplex
        if before <= _LIGHT_STEPS < self._spent:
            self._on_heavy()
