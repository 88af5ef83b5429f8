"""Overlaps work that waits: reads, each of which takes a round trip when the source is a hub."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from ovserve.system.threads import ThreadPool

T = TypeVar("T")
R = TypeVar("R")

SLICE_VALUES = 4 << 20  # bounds the memory of a conversion


def read_ahead(read: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[R]:
    """`map`, with a few results on their way at once."""
    pool, pending = ThreadPool(at_once, "ovserve-read"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) == at_once:
                yield awaited(pending.popleft())
        while pending:
            yield awaited(pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def awaited(future: Future[R]) -> R:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=1)  # on Windows, Ctrl+C doesn't end a wait
    return future.result()


def slices(rows: range, columns: int) -> list[range]:
    step = max(2, SLICE_VALUES // columns & ~1)
    return [rows[first : first + step] for first in range(0, len(rows), step)]
