"""Turns the reads that a conversion is going to make into fewer and larger requests, and sends them ahead of need."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from ovserve.converters.readahead import awaited
from ovserve.system.threads import ThreadPool

CONNECTIONS = 8
_REQUEST_BYTES = 16 << 20
_HELD_BYTES = CONNECTIONS * _REQUEST_BYTES
_WINDOW_BYTES = _HELD_BYTES // 2  # only reads that are due this close together are joined
_GAP_BYTES = 128 << 10  # cheaper to fetch and drop than a round trip


class Span(NamedTuple):
    file: str
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass
class _Request:
    span: Span
    due: int  # its first read's place in the window
    unread: int = 0
    data: Future[bytes] | None = None


class Prefetcher:
    def __init__(self, read: Callable[[str, int, int], bytes], plan: Iterable[list[Span]]) -> None:
        """The plan has each stage's reads in roughly their order. One that is never made keeps its memory."""
        self._read, self._pool, self._lock = read, ThreadPool(CONNECTIONS, "ovserve-fetch"), threading.Lock()
        self._requests_for = defaultdict[Span, deque[_Request]](deque)
        self._unsent = deque(request for spans in plan for window in _windows(spans) for request in self._join(window))
        self._held = 0
        self._send_ahead()

    def take(self, span: Span) -> memoryview | None:
        """None for a read that wasn't planned."""
        with self._lock:
            if not self._requests_for.get(span):
                return None
            request = self._requests_for[span].popleft()
            pending = self._send(request)
        data, start = memoryview(awaited(pending)), span.offset - request.span.offset
        with self._lock:
            request.unread -= 1
            if not request.unread:
                request.data, self._held = None, self._held - request.span.length
                self._send_ahead()
        return data[start : start + span.length]

    def close(self) -> None:
        with self._lock:
            self._unsent.clear()
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _join(self, window: list[Span]) -> list[_Request]:
        requests: list[_Request] = []
        for span, due in sorted((span, due) for due, span in enumerate(window)):
            if requests and (joined := _joined(requests[-1].span, span)):
                requests[-1].span, requests[-1].due = joined, min(requests[-1].due, due)
            else:
                requests.append(_Request(span, due))
            requests[-1].unread += 1
            self._requests_for[span].append(requests[-1])
        return sorted(requests, key=lambda request: request.due)

    def _send_ahead(self) -> None:
        while self._unsent and self._held + self._unsent[0].span.length <= _HELD_BYTES:
            if (request := self._unsent.popleft()).unread:
                self._send(request)

    def _send(self, request: _Request) -> Future[bytes]:
        if request.data is None:
            request.data = self._pool.submit(self._read, *request.span)
            self._held += request.span.length
        return request.data


def _joined(first: Span, second: Span) -> Span | None:
    length = max(first.end, second.end) - first.offset
    near = first.file == second.file and second.offset <= first.end + _GAP_BYTES
    return first._replace(length=length) if near and length <= _REQUEST_BYTES else None


def _windows(spans: list[Span]) -> Iterator[list[Span]]:
    window, size = list[Span](), 0
    for span in spans:
        if size + span.length > _WINDOW_BYTES:
            yield window
            window, size = [], 0
        window.append(span)
        size += span.length
    yield window
