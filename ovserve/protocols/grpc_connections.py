"""Evicts idle gRPC connections to keep room for new ones. grpcio has a cap, but at it turns newcomers away."""

import asyncio
import logging
import math
import os
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import psutil

from ovserve.system import posix

logger = logging.getLogger(__name__)
_CHECK_SECONDS, _FULL_SHARE = 0.25, 0.75
_TCP_INFO, _BYTES_RECEIVED = 11, struct.Struct("128xQ")  # as Linux has them
_FRAMING_BYTES = 1 << 10
Peer = tuple[str, int]


class GrpcConnections:
    def __init__(self, cap: int) -> None:
        self.cap, self.ports = cap, set[int]()
        self._calls = Counter[Peer]()
        self._idle: dict[Peer, None] = {}  # the longest first
        self._warned = False

    @contextmanager
    def busy(self, peer: str) -> Iterator[None]:
        self._calls[key := read_peer(peer)] += 1
        self._idle.pop(key, None)
        try:
            yield
        finally:
            self._calls[key] -= 1
            if not self._calls[key]:
                del self._calls[key]

    async def keep_room(self, others: Callable[[], int]) -> None:
        """`others` counts REST's connections. Windows doesn't tell which socket is which, so there they time out."""
        process, most = psutil.Process(), int(self.cap * _FULL_SHARE)
        while not posix.WINDOWS:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(OSError, psutil.Error):
                if process.num_fds() - others() > most:
                    found = await asyncio.to_thread(process.net_connections, "tcp")
                    self._shed({_peer(c.raddr): c.fd for c in found if c.raddr and c.laddr.port in self.ports}, most)

    def _shed(self, descriptors: dict[Peer, int], most: int) -> None:
        self._idle = {
            peer: None for peer in (*self._idle, *descriptors) if peer in descriptors and peer not in self._calls
        }
        for peer in list(self._idle)[: max(0, len(descriptors) - most)]:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "gRPC has %d connections, so those that have been idle longest are closed.", len(descriptors)
                )
            with suppress(OSError), _copy_of(descriptors[peer]) as copy:
                if _peer(copy.getpeername()) == peer:  # the number may have been given to another since
                    copy.shutdown(socket.SHUT_RDWR)


class Inflow:
    """What each connection has sent since it was first asked about, beyond the messages that have come whole."""

    def __init__(self) -> None:
        self._descriptors: dict[Peer, int | None] = {}
        self._explained: dict[Peer, int] = {}

    def deliver(self, peer: Peer, size: int) -> None:
        if peer in self._explained:
            self._explained[peer] += size + _FRAMING_BYTES

    def of(self, peer: Peer) -> float:
        """Infinite where the system doesn't tell."""
        if peer not in self._descriptors:
            self._descriptors |= {peer: None} | dict(_connected())
        if (descriptor := self._descriptors[peer]) is not None:
            with suppress(OSError, struct.error), _copy_of(descriptor) as copy:
                (received,) = _BYTES_RECEIVED.unpack(
                    copy.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, _BYTES_RECEIVED.size)
                )
                if received:
                    return float(received - self._explained.setdefault(peer, received))
        return math.inf


def read_peer(peer: str) -> Peer:
    """From `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    address, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return address.strip("[]"), int(port)


def _connected() -> Iterator[tuple[Peer, int]]:
    for entry in Path("/proc/self/fd").iterdir() if posix.LINUX else ():
        with suppress(OSError, TypeError, IndexError), _copy_of(int(entry.name)) as copy:  # most are something else
            yield _peer(copy.getpeername()), int(entry.name)


@contextmanager
def _copy_of(descriptor: int) -> Iterator[socket.socket]:
    copied = os.dup(descriptor)
    try:
        copy = socket.socket(fileno=copied)
    except OSError:
        os.close(copied)
        raise
    with copy:
        yield copy


def _peer(address: Peer) -> Peer:
    return address[0].removeprefix("::ffff:"), address[1]
