"""How the code that reads a request says what memory it is about to take. Outside a server nobody is counting."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Allowance(Protocol):
    closed: bool  # its request has ended, so the work can stop

    def spend(self, size: int) -> None: ...

    def refund(self, size: int) -> None: ...


CURRENT: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def spend(size: int) -> None:
    """Until the request ends. It may raise, and then the work is begun again when there is room."""
    if allowance := CURRENT.get():
        allowance.spend(size)


def refund(size: int) -> None:
    if allowance := CURRENT.get():
        allowance.refund(size)


@contextmanager
def borrowed(size: int) -> Iterator[None]:
    spend(size)
    try:
        yield
    finally:
        refund(size)


def is_abandoned() -> bool:
    return bool((allowance := CURRENT.get()) and allowance.closed)
