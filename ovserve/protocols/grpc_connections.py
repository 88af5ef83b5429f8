"""Keeps places free among gRPC's connections. grpcio has a cap, but at it turns newcomers away."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import psutil

from ovserve.graphs import posix

logger = logging.getLogger(__name__)
_CHECK_SECONDS, _FULL_SHARE = 0.25, 0.75


class GrpcConnections:
    def __init__(self, cap: int) -> None:
        self.cap, self.ports = cap, set[int]()
        self._calls = Counter[tuple[str, int]]()
        self._idle: dict[tuple[str, int], None] = {}  # the longest first
        self._warned = False

    @contextmanager
    def busy(self, peer: str) -> Iterator[None]:
        address, _, port = unquote(peer).partition(":")[2].rpartition(":")
        self._calls[key := (address.strip("[]"), int(port))] += 1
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

    def _shed(self, descriptors: dict[tuple[str, int], int], most: int) -> None:
        self._idle = {
            peer: None for peer in (*self._idle, *descriptors) if peer in descriptors and peer not in self._calls
        }
        for peer in list(self._idle)[: max(0, len(descriptors) - most)]:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "gRPC has %d connections, so those that have been idle longest are closed.", len(descriptors)
                )
            with suppress(OSError), socket.fromfd(descriptors[peer], socket.AF_INET6, socket.SOCK_STREAM) as copy:
                if _peer(copy.getpeername()) == peer:  # the number may have been given to another since
                    copy.shutdown(socket.SHUT_RDWR)


def _peer(address: tuple[str, int]) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:"), address[1]
