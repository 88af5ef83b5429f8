"""Overlaps reads, each of which waits a round trip when the source is a hub."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Together these bound the memory of a conversion.
SLICE_VALUES = 4 << 20
_IN_FLIGHT = 8


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with a few results on their way at once."""
    pool, pending = ThreadPoolExecutor(_IN_FLIGHT), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) == _IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def slices(rows: range, columns: int) -> list[range]:
    step = max(2, SLICE_VALUES // columns & ~1)
    return [rows[first : first + step] for first in range(0, len(rows), step)]
