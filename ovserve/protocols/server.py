"""The HTTP server."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from ovserve.protocols import openai, openai_errors
from ovserve.protocols.host import ModelHost

logger = logging.getLogger(__name__)
MAX_BODY_BYTES = 32 << 20
_SHUTDOWN_SECONDS = 5


@asynccontextmanager
async def serving(host: ModelHost, address: str, port: int) -> AsyncIterator[str]:
    """Load the chosen models and listen. Gives the URL."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[openai_errors.middleware])
    app.add_routes([web.get("/health", _health), *openai.OpenAiAdapter(host).routes()])
    # Cancelling the handler of a client that has left is what cancels its request.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await host.load_chosen()
        await web.TCPSite(runner, address, port).start()
        yield f"http://{f'[{address}]' if ':' in address else address}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        await host.close()


async def serve_forever(host: ModelHost, address: str, port: int) -> None:
    stop = asyncio.Event()
    with suppress(NotImplementedError):  # Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with serving(host, address, port) as url:
        logger.info("Serving %s at %s/v1", ", ".join(host.offered()) or "an empty repository", url)
        await stop.wait()


async def _health(_request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})
