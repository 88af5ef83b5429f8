"""What the REST adapters share: JSON bodies and streamed replies."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

import msgspec
from aiohttp import web

from ovserve.common.json_text import Data, decode_json
from ovserve.common.request import TOO_DEEP
from ovserve.errors import RequestError
from ovserve.hosting.request_budget import Executors, current_account
from ovserve.protocols.connections import connection_of
from ovserve.protocols.errors import Failure, describe

T = TypeVar("T")
Json = dict[str, Any]
EVENT_STREAM = "text/event-stream"
KEEP_ALIVE = b": the prompt is being read\n\n"
# Less JSON than this is converted sooner than a thread wakes.
_INLINE_BYTES = 64 << 10
MAX_BODY_BYTES = 32 << 20
_EXECUTORS = Executors("json")


class Adapter(Protocol):
    def routes(self) -> list[web.RouteDef]: ...

    def error_body(self, failure: Failure) -> Json: ...


def parse_json(data: Data) -> Json:
    try:
        body: Json = decode_json(data, Json)
        return body
    except RecursionError as error:
        raise RequestError(TOO_DEEP) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body must be a JSON object in UTF-8: {error}.") from error


async def read_body(request: web.Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """It is counted as it arrives, so a client can't hold memory by only announcing a length."""
    account, connection, body = current_account(), connection_of(request), bytearray()
    if (request.content_length or 0) > limit:
        raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
    with connection.receiving(), account.uploading():
        while chunk := await connection.receive(request.content):
            if len(body) + len(chunk) > limit:
                raise web.HTTPRequestEntityTooLarge(limit, len(body) + len(chunk))
            await account.reserve(len(chunk))
            body += chunk
    return body


async def read_json(request: web.Request) -> Json:
    return await read_as(request, lambda body: body)


async def read_as(request: web.Request, read: Callable[[Json], T], *, default: bytes = b"") -> T:
    data = await read_body(request)
    try:
        return await without_blocking(len(data), lambda: read(parse_json(data or default)))
    finally:
        current_account().refund(len(data))
        data = bytearray()


async def without_blocking(size: int, convert: Callable[[], T]) -> T:
    """`convert` is run again if it had to wait for memory."""
    return await current_account().run(convert, None if size < _INLINE_BYTES else _EXECUTORS)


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
    current_account().streams = True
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
