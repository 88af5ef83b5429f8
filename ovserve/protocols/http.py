"""What the REST adapters share: JSON bodies and streamed replies."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

import msgspec
from aiohttp import web

from ovserve.errors import RequestError
from ovserve.protocols.errors import Failure, describe
from ovserve.request import TOO_DEEP

T = TypeVar("T")
Json = dict[str, Any]
EVENT_STREAM = "text/event-stream"
KEEP_ALIVE = b": the prompt is being read\n\n"
# Less JSON than this is converted sooner than a thread wakes.
_INLINE_BYTES = 64 << 10


class Adapter(Protocol):
    def routes(self) -> list[web.RouteDef]: ...

    def error_body(self, failure: Failure) -> Json: ...


def parse_json(data: bytes | memoryview) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except RecursionError as error:
        raise RequestError(TOO_DEEP) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body must be a JSON object in UTF-8: {error}.") from error


async def read_json(request: web.Request) -> Json:
    return parse_json(await request.read())


async def read_as(request: web.Request, read: Callable[[Json], T]) -> T:
    data = await request.read()
    return await without_blocking(len(data), lambda: read(parse_json(data)))


async def without_blocking(size: int, convert: Callable[[], T]) -> T:
    return convert() if size < _INLINE_BYTES else await asyncio.to_thread(convert)


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def event(body: Any) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(body: Json) -> bytes:
    return f"event: {body['type']}\n".encode() + event(body)


async def stream_response(
    request: web.Request,
    pieces: AsyncGenerator[bytes],
    last_words: Callable[[Failure], bytes],
    content_type: str = EVENT_STREAM,
) -> web.StreamResponse:
    """An error before the first piece, which may be empty, still gets a status of its own."""
    response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                if not response.prepared:
                    await response.prepare(request)
                if piece:
                    await response.write(piece)
    except asyncio.CancelledError:
        if request.transport:  # closing would wait for a client that has stopped reading
            request.transport.abort()
        raise
    except Exception as error:
        if not response.prepared or isinstance(error, ConnectionError):
            raise
        await response.write(last_words(describe(error)))
    return response
