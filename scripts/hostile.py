"""Clients that stay inside every stated limit, and still try to take all of a server's memory, descriptors or time.

Each gives how its requests ended. They are aimed only at the servers that `measure_bounds.py` and `soak.py` start.
"""

import asyncio
import base64
import io
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import aiohttp
import grpc
import PIL.Image

from ovserve.protocols.kserve import schema

CHAT, LOOPBACK, LARGE = "/v1/chat/completions", "127.0.0.1", 30_000_000
# The toy's own, with a place for images, and a loop without end for a request that asks for it.
TEMPLATE = """
{%- for _ in range(99999 if runaway else 0) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}
{%- for message in messages %}
{{- '<|im_start|>' ~ message.role ~ '\\n' }}
{%- if message.content is string %}{{ message.content | trim }}{% else %}
{%- for part in message.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"""
Outcomes = Counter[int | str]


@dataclass(frozen=True)
class Target:
    rest_port: int
    grpc_port: int
    model: str
    seconds: float  # how long a client that would never finish goes on

    def chat(self, content: Any = "Hi", **fields: Any) -> bytes:
        body = {"model": self.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields
        return json.dumps(body).encode()

    async def post(self, path: str, bodies: Iterable[bytes], *, endless: bool = False, **options: Any) -> Outcomes:
        """All at once."""

        async def pieces(body: bytes) -> AsyncIterator[memoryview]:
            for start in range(0, len(body), 1 << 18):
                yield memoryview(body)[start : start + (1 << 18)]

        async def one(body: bytes) -> int | str:
            headers = options.get("headers", {}) | (
                {} if options.get("chunked") else {"Content-Length": str(len(body))}
            )
            try:
                async with (
                    asyncio.timeout(self.seconds if endless else 60),
                    session.post(path, data=pieces(body), headers=headers) as response,
                ):
                    async for _ in response.content.iter_any():
                        pass
                    return response.status
            except TimeoutError:
                return "left" if endless else "hung"
            except aiohttp.ClientError:
                return "closed"

        async with aiohttp.ClientSession(f"http://{LOOPBACK}:{self.rest_port}") as session:
            return Counter(await asyncio.gather(*map(one, bodies)))

    async def hold(self, port: int, count: int, sent: bytes = b"") -> Outcomes:
        async with AsyncExitStack() as stack:
            for _ in range(count):
                with suppress(ConnectionError):
                    _, writer = await asyncio.open_connection(LOOPBACK, port)
                    stack.callback(lambda held: held.transport.abort(), writer)
                    writer.write(sent)
            await asyncio.sleep(self.seconds)
        return Outcomes({"left": count})


async def idle_connections(target: Target) -> Outcomes:
    return await target.hold(target.rest_port, 1050)


async def idle_grpc_connections(target: Target) -> Outcomes:
    return await target.hold(target.grpc_port, 1050)


async def unfinished_headers(target: Target) -> Outcomes:
    return await target.hold(target.rest_port, 1050, b"GET / HTTP/1.1\r\n" + b"X: %b\r\n" % (b"a" * 8000) * 9)


async def stalled_uploads(target: Target) -> Outcomes:
    return await target.hold(target.rest_port, 1050, _head(LARGE) + b" " * 400_000)


async def many_images(target: Target) -> Outcomes:
    """The shorter ones fit a context that the longest doesn't."""
    parts = [{"type": "image", "image": image} for image in await asyncio.to_thread(_plain_images)]
    return await target.post(CHAT, [target.chat(parts[:count]) for count in (100, 30, *[8] * 8)], endless=True)


async def large_bodies(target: Target) -> Outcomes:
    return await target.post(CHAT, [target.chat(user="a" * LARGE)] * 48)


async def chunked_bodies(target: Target) -> Outcomes:
    return await target.post(CHAT, [target.chat("word " * (LARGE // 5))] * 16, chunked=True)


async def empty_arrays(target: Target) -> Outcomes:
    """The second is as many as are allowed."""
    bodies = [target.chat()[:-1] + b', "unknown": [' + b"[]," * count + b"[]]}" for count in (LARGE // 3, 390_000)]
    return await target.post(CHAT, bodies * 2)


async def counted_tokens(target: Target) -> Outcomes:
    bodies = [target.chat("word " * (size // 5)) for size in (LARGE, *[LARGE // 20] * 6)]
    return await target.post("/v1/messages/count_tokens", bodies)


async def large_tensors(target: Target) -> Outcomes:
    size = 250 << 20
    tensor = {"name": "text_input", "datatype": "UINT8", "shape": [size], "parameters": {"binary_data_size": size}}
    header = json.dumps({"inputs": [tensor]}).encode()
    length = {"Inference-Header-Content-Length": str(len(header))}
    return await target.post(f"/v2/models/{target.model}/infer", [header + bytes(size)] * 4, headers=length)


async def large_grpc_messages(target: Target) -> Outcomes:
    tensor = {"name": "text_input", "datatype": "UINT8", "shape": [LARGE]}
    kind = schema.message_type("ModelInferRequest")
    message = kind(model_name=target.model, inputs=[tensor], raw_input_contents=[bytes(LARGE)]).SerializeToString()

    async def one(data: bytes) -> str:
        try:
            await channel.unary_unary(f"/{schema.SERVICE}/ModelInfer")(data, timeout=60, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            return str(error.code().name)
        return "OK"

    async with grpc.aio.insecure_channel(f"{LOOPBACK}:{target.grpc_port}") as channel:
        # The last is nothing but empty inputs.
        return Counter(await asyncio.gather(*map(one, [message] * 32 + [b"\x2a\x00" * (LARGE // 2)])))


async def large_enum(target: Target) -> Outcomes:
    wanted = {"type": "json_schema", "schema": {"enum": [f"choice number {n}" for n in range(20_000)]}}
    body = target.chat(n=128, max_tokens=8, response_format=wanted, reasoning_effort="none")
    return await target.post(CHAT, [body])


async def endless_replies(target: Target) -> Outcomes:
    return await target.post(CHAT, [target.chat(n=64, ignore_eos=True, max_tokens=None)], endless=True)


async def piled_logprobs(target: Target) -> Outcomes:
    body = target.chat(n=128, ignore_eos=True, max_tokens=None, logprobs=True, top_logprobs=20)
    return await target.post(CHAT, [body], endless=True)


async def unread_stream(target: Target) -> Outcomes:
    body = target.chat(n=128, ignore_eos=True, max_tokens=None, logprobs=True, top_logprobs=20, stream=True)
    return await target.hold(target.rest_port, 1, _head(len(body)) + body)


async def looping_template(target: Target) -> Outcomes:
    return await target.post(CHAT, [target.chat(chat_template_kwargs={"runaway": True})] * 40, endless=True)


def _head(length: int) -> bytes:
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


@cache
def _plain_images() -> list[str]:
    images = []
    for shade in range(100):
        PIL.Image.new("RGB", (1440, 1440), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        images.append(base64.b64encode(file.getvalue()).decode())
    return images


_HELD, _REFUSED = {"left"}, {400, 413, 429}
# How each one's requests may end. The server may close on a client that is still sending when it has been refused.
CLIENTS: dict[Callable[[Target], Coroutine[Any, Any, Outcomes]], set[Any]] = {
    idle_connections: _HELD,
    idle_grpc_connections: _HELD,
    unfinished_headers: _HELD,
    stalled_uploads: _HELD,
    many_images: {200, "left", *_REFUSED},
    large_bodies: {200, 429, "closed"},
    chunked_bodies: {*_REFUSED, "closed"},
    empty_arrays: {200, *_REFUSED},
    counted_tokens: {200, 413, 429},
    large_tensors: {*_REFUSED, "closed"},
    large_grpc_messages: {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"},
    large_enum: {200, 429},
    endless_replies: {200, "left", 429},
    piled_logprobs: {200, "left", 413, 429},
    unread_stream: _HELD,
    looping_template: {"left", 400, 429},
}
