"""Listens for REST and gRPC, and shuts down gracefully."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ovserve.errors import ModelError
from ovserve.hosting.host import ModelHost
from ovserve.protocols.access import Access
from ovserve.protocols.connections import Connections, share_connections
from ovserve.protocols.grpc_connections import GrpcConnections
from ovserve.protocols.rest import build_application
from ovserve.system import posix
from ovserve.system.resources import claim_descriptors, free_promptly

logger = logging.getLogger(__name__)
_LAST_WRITES_SECONDS = 2
_THREAD_TURN_SECONDS = 0.0005
_BODY_BUFFER_BYTES = 16 << 10  # twice this is read ahead of a request that waits


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line of a request that it can't parse, which may be the one with the key."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.exc_info = f"{record.msg}: it is not valid HTTP ({type(error).__name__}).", None
    return True


logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)


@dataclass(frozen=True)
class Listener:
    addresses: tuple[str, ...]
    port: int  # 0 is any that is free

    def authority(self, address: str, port: int) -> str:
        return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@asynccontextmanager
async def serving(
    host: ModelHost, access: Access, rest: Listener | None, grpc: Listener | None
) -> AsyncIterator[list[str]]:
    """Gives the addresses. The server answers at once, and is ready when its models are."""
    addresses, tls = [], access.tls()
    for_rest, for_grpc = share_connections(claim_descriptors(), host.request_budget.ceiling, with_grpc=bool(grpc))
    rest_connections: Callable[[], int] = int
    async with AsyncExitStack() as stack:
        if rest:
            # Cancelling the handler of a client that has left is what cancels its request.
            runner = web.AppRunner(
                build_application(host, access),
                handler_cancellation=True,
                auto_decompress=False,
                access_log=None,
                read_bufsize=_BODY_BUFFER_BYTES,
                shutdown_timeout=_LAST_WRITES_SECONDS,
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            assert runner.server
            connections = Connections(runner.server, tls, for_rest, host.limits, host.request_budget)
            stack.push_async_callback(connections.close)
            rest_connections = connections.count
            for address in rest.addresses:
                port = await connections.listen(address, rest.port)
                addresses.append(f"{'https' if tls else 'http'}://{rest.authority(address, port)}/v1")
        if grpc:
            from ovserve.protocols.grpc_server import build_server, listen  # not needed without it, and large

            server = build_server(host, access, channels := GrpcConnections(for_grpc))
            for address in grpc.addresses:
                channels.ports.add(port := listen(server, grpc.authority(address, grpc.port), access))
                addresses.append(f"gRPC {grpc.authority(address, port)}")
            await server.start()
            stack.callback(asyncio.create_task(channels.keep_room(rest_connections)).cancel)
            stack.push_async_callback(server.stop, _LAST_WRITES_SECONDS)
        stack.push_async_callback(host.close)
        await host.start()
        yield addresses


async def serve_forever(
    host: ModelHost, access: Access, rest: Listener | None, grpc: Listener | None, *, must_load: bool
) -> None:
    """Until SIGTERM, which drains, or Ctrl-C, which doesn't."""
    stopping = asyncio.Event()
    # After each of its system calls, the event loop waits this long for a thread that renders a prompt.
    sys.setswitchinterval(_THREAD_TURN_SECONDS)
    free_promptly()
    gc.freeze()  # a full collection stops every thread, and need not look at the libraries
    posix.on_termination(asyncio.get_running_loop(), stopping.set)
    async with serving(host, access, rest, grpc) as addresses:
        loading, stopped = asyncio.create_task(host.settled()), asyncio.create_task(stopping.wait())
        await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
        if not stopping.is_set():
            if must_load and (failed := [name for name, model in host.models.items() if not model.healthy]):
                raise ModelError(f"The server has stopped, as {' and '.join(failed)} can't be loaded.")
            names = ", ".join(model.name for model in await host.offered()) or "no model yet"
            logger.info("Serving %s at %s", names, " and ".join(addresses))
        await stopped
        logger.info("Finishing the requests in flight.")
        await host.drain()
