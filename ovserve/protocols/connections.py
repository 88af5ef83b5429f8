"""REST's connections: how many there may be, how long each may keep the server waiting, and which is evicted."""

import asyncio
import asyncio.sslproto
import logging
import math
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from aiohttp import StreamReader, web

from ovserve.errors import OverloadedError
from ovserve.hosting.limits import Limits
from ovserve.hosting.request_budget import RequestBudget

logger = logging.getLogger(__name__)
# Descriptors for workers' pipes, files and fetched images.
_SPARE_SHARE, _MOST_SPARE, _GRPC_SHARE = 8, 512, 4
_CONNECTION_BYTES, _FEWEST = 160 << 10, 256
_HEAD_BYTES = 64 << 10
_HEAD_READ_BYTES, _BODY_READ_BYTES = 16 << 10, 32 << 10
# A client must send this much within `reader_seconds`, or within this share of that while memory is short.
_STRIDE_BYTES, _HURRIED_SHARE = 128 << 10, 0.1
_BACKLOG, _ACCEPTS_IN_A_TURN = 2048, 8
_SWEEP_SECONDS, _QUIET_SECONDS = 0.5, 600
# Otherwise every TLS connection has a buffer of 256 KiB.
asyncio.sslproto.SSLProtocol.max_size = 32 << 10


def share_connections(descriptors: int, memory: int, *, with_grpc: bool) -> tuple[int, int]:
    """How many REST and gRPC may have."""
    count = descriptors - min(descriptors // _SPARE_SHARE, _MOST_SPARE)
    count = min(count, max(_FEWEST, memory // 8 // _CONNECTION_BYTES))
    for_grpc = count // _GRPC_SHARE if with_grpc else 0
    return count - for_grpc, for_grpc


class Connections:
    """It does its own accepting, as asyncio's takes a whole backlog before any of it can be counted."""

    def __init__(
        self,
        handlers: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        cap: int,
        limits: Limits,
        budget: RequestBudget,
    ) -> None:
        self.handlers, self.tls, self.limits = handlers, tls, limits
        self.buffer = memoryview(bytearray(_BODY_READ_BYTES))
        self.awaited: dict[Connection, None] = {}  # those that wait for their client, the longest first
        self._open: set[Connection] = set()
        self._cap, self.budget, self._warned_at = cap, budget, -math.inf
        self._listeners: list[socket.socket] = []
        self._tasks = [asyncio.create_task(self._sweep())]

    def count(self) -> int:
        return len(self._open)

    @property
    def crowded(self) -> bool:
        """The last places are kept for health checks, and for telling others to come back."""
        return len(self._open) - len(self.awaited) > self._cap - max(2, self._cap // 16)

    async def listen(self, address: str, port: int) -> int:
        found = await asyncio.get_running_loop().getaddrinfo(
            address or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        for family, place in dict.fromkeys((entry[0], entry[4]) for entry in found):
            try:
                socket.socket(family).close()
            except OSError:  # `localhost` may name an address of IPv6 on a system without it
                if len(found) > 1:
                    continue
            listener = socket.create_server((place[0], port, *place[2:]), family=family, backlog=_BACKLOG)
            listener.setblocking(False)
            port = listener.getsockname()[1]
            self._listeners.append(listener)
            self._tasks.append(asyncio.create_task(self._accept(listener)))
        return port

    async def close(self) -> None:
        """Requests that are being answered are left to the application."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for listener in self._listeners:
            listener.close()
        for connection in list(self.awaited):
            if not connection.unsent:
                connection.drop()

    def forget(self, connection: "Connection") -> None:
        self.awaited.pop(connection, None)
        if connection in self._open:
            self._open.remove(connection)
            self.budget.add_lasting(-_CONNECTION_BYTES)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            for _ in range(_ACCEPTS_IN_A_TURN):
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except ConnectionError:  # it has left already
                    continue
                except OSError:  # something else has taken the descriptors
                    self._evict_one()
                    await asyncio.sleep(0.05)
                    continue
                if len(self._open) >= self._cap and not self._evict_one():
                    accepted.close()
                    continue
                self._open.add(Connection(self, accepted))
                self.budget.add_lasting(_CONNECTION_BYTES)
            await asyncio.sleep(0)

    def _evict_one(self) -> bool:
        if time.monotonic() - self._warned_at > _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "There are %d connections, so those that have been idle longest are closed.", len(self._open)
            )
        if oldest := next(iter(self.awaited), None):
            oldest.drop()
        return oldest is not None

    async def _sweep(self) -> None:
        """Time is counted in sweeps, so that a pause of the server itself is not held against its clients."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in list(self._open):
                connection.age(_SWEEP_SECONDS)


class Connection(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp, from before the TLS handshake."""

    def __init__(self, owner: Connections, accepted: socket.socket) -> None:
        self._owner = owner
        self._socket: socket.socket | None = accepted
        self._transport: asyncio.Transport | None = None
        self._body: StreamReader | None = None  # the latest request's, until all of it has come
        self._head_bytes = self._stride = self._last_unsent = 0
        self._serving = False
        self._patience, self._stalled = owner.limits.header_seconds, 0.0
        self._await_client()
        self._opening: asyncio.Task[None] | None = asyncio.create_task(self._open())
        self._opening.add_done_callback(self._opened)

    @property
    def crowded(self) -> bool:
        return self._owner.crowded

    @property
    def unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def check_room(self) -> None:
        if self.crowded:
            raise OverloadedError("The server has as many requests as it has connections for; try again shortly.")

    @contextmanager
    def serving(self, request: web.Request) -> Iterator[None]:
        self._serving, self._head_bytes, self._body = True, 0, request.content
        self._owner.awaited.pop(self, None)
        try:
            yield
        finally:
            self._serving, self._patience = False, self._owner.limits.keep_alive_seconds
            if self._transport:
                self._await_client()

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """While its body is coming, a request may be evicted."""
        self._await_client()
        self._stride, self._patience = 0, self._owner.limits.reader_seconds
        try:
            yield
        finally:
            self._owner.awaited.pop(self, None)

    async def receive(self, body: StreamReader) -> bytes:
        while not (chunk := body.read_nowait()) and not body.at_eof():
            allowed, started = self._owner.limits.reader_seconds, time.monotonic()
            if self._patience < (allowed * (1 - _HURRIED_SHARE) if self._owner.budget.short else 0):
                pace = f"{_STRIDE_BYTES >> 10} KiB in {allowed:g} s, or in {allowed * _HURRIED_SHARE:g} s"
                raise web.HTTPRequestTimeout(text=f"A body must come at {pace} while memory is short.")
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * _SWEEP_SECONDS):
                    chunk = await body.readany()
            self._patience -= min(time.monotonic() - started, 2 * _SWEEP_SECONDS)
            if chunk:
                break
        self._stride += len(chunk)
        if self._stride >= _STRIDE_BYTES:
            self._stride, self._patience = 0, self._owner.limits.reader_seconds
            self._await_client()
        return chunk

    def age(self, seconds: float) -> None:
        unsent = self.unsent
        self._stalled = self._stalled + seconds if 0 < self._last_unsent <= unsent else 0
        self._last_unsent = unsent
        self._patience -= 0 if self._serving else seconds
        # A stream's tokens pile up behind a client that doesn't read.
        allowed = self._owner.limits.reader_seconds * (_HURRIED_SHARE if self._owner.budget.short else 1)
        if self._stalled > allowed or (self._patience < 0 and not self._serving):
            self.drop()

    def drop(self) -> None:
        self._owner.forget(self)
        if self._transport:
            self._transport.abort()
        elif self._opening:
            self._opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._handler = cast(asyncio.Transport, transport), self._owner.handlers()
        self._handler.connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._owner.buffer if self._body and not self._body.is_eof() else self._owner.buffer[:_HEAD_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._body or self._body.is_eof():
            if not (self._serving or self._head_bytes):
                self._patience = self._owner.limits.header_seconds
            self._body, self._head_bytes = None, self._head_bytes + nbytes
            # aiohttp would keep a megabyte of headers, for each of 32 pipelined requests.
            if self._head_bytes > _HEAD_BYTES + _HEAD_READ_BYTES:
                return self.drop()
        return self._handler.data_received(bytes(self._owner.buffer[:nbytes]))

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._last_unsent = 0
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.forget(self)
        if self._transport:
            self._transport = self._body = None
            self._handler.connection_lost(exc)

    def _await_client(self) -> None:
        self._owner.awaited.pop(self, None)
        self._owner.awaited[self] = None

    async def _open(self) -> None:
        # After a reply, the other side's goodbye isn't worth a place for long.
        tls: dict[str, Any] = {"ssl": self._owner.tls, "ssl_shutdown_timeout": self._owner.limits.header_seconds}
        assert self._socket
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handed, self._socket = self._socket, None
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, handed, **tls if self._owner.tls else {})

    def _opened(self, task: asyncio.Task[None]) -> None:
        self._opening = None
        if task.cancelled() or task.exception():  # it was evicted, or its handshake failed
            self._owner.forget(self)
            if self._socket:  # otherwise asyncio has closed it
                self._socket.close()


def connection_of(request: web.Request) -> Connection:
    if not (request.transport and isinstance(connection := request.transport.get_protocol(), Connection)):
        raise asyncio.CancelledError  # its client has left
    return connection
