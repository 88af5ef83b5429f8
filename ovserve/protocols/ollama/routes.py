"""Ollama's routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import msgspec
import numpy as np
from aiohttp import web

from ovserve.backends.encoder_calls import embedding_inputs
from ovserve.common.manifest import Task
from ovserve.common.request import parse
from ovserve.converters.formats import GGUF, names_gguf
from ovserve.errors import RequestError
from ovserve.hosting.admin import pull, remove
from ovserve.hosting.host import ModelHost
from ovserve.hosting.lease import Lease
from ovserve.protocols.access import Access
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Json, json_response, read_as, stream_response, without_blocking
from ovserve.protocols.ollama import listing
from ovserve.protocols.ollama.replies import Chunks
from ovserve.protocols.ollama.requests import Generating, Named
from ovserve.protocols.openapi import described

# The release of Ollama whose API this follows. Clients compare it with the oldest that they can use.
_API_VERSION = "0.33.0"


class _Embedding(Named):
    input: str | list[str] | None = None
    prompt: str | None = None  # the older route's
    truncate: bool | None = None
    dimensions: int | None = None


class OllamaAdapter:
    def __init__(self, host: ModelHost, access: Access) -> None:
        self._host, self._access = host, access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._greet),
            web.get("/api/version", self._version),
            web.get("/api/tags", self._tags),
            web.get("/api/ps", self._running),
            web.post("/api/show", self._show),
            web.post("/api/chat", self._generate),
            web.post("/api/generate", self._generate),
            web.post("/api/embed", self._embed),
            web.post("/api/embeddings", self._embed),
            web.post("/api/pull", self._pull),
            web.delete("/api/delete", self._delete),
        ]

    def error_body(self, failure: Failure) -> Json:
        return {"error": failure.message}

    @described("Say that the server is running")
    async def _greet(self, _request: web.Request) -> web.Response:
        return web.Response(text="ovserve is running")

    @described("Give the release of Ollama that the API follows")
    async def _version(self, _request: web.Request) -> web.Response:
        return json_response({"version": _API_VERSION})

    @described("List the models")
    async def _tags(self, _request: web.Request) -> web.Response:
        candidates = [model.find(None) for model in await self._host.offered()]
        return json_response({"models": await asyncio.to_thread(lambda: list(map(listing.tag, candidates)))})

    @described("List the loaded models")
    async def _running(self, _request: web.Request) -> web.Response:
        loaded = [
            (instance, model.idle_seconds(instance), await model.context_length(instance.candidate))
            for model in list(self._host.models.values())
            for instance in list(model.instances)
            if instance.ready
        ]
        return json_response({"models": await asyncio.to_thread(lambda: [listing.running(*each) for each in loaded])})

    @described("Describe a model", Named)
    async def _show(self, request: web.Request) -> web.Response:
        model, number = await self._host.find((await _read_name(request)).reference)
        candidate = model.find(number)
        context = await model.context_length(candidate)
        return json_response(await asyncio.to_thread(listing.show, candidate, context))

    @described("Answer a chat or a prompt", Generating)
    async def _generate(self, request: web.Request) -> web.StreamResponse:
        asked, body = await read_as(request, lambda body: (parse(body, Generating), body))
        chunks = Chunks(asked.model or "", chat=request.path.endswith("chat"))

        async def replies() -> AsyncGenerator[Json]:
            if asked.is_empty and asked.keep_seconds == 0:
                self._access.check_operator(request.remote, request.headers)
                for instance in (await self._host.find(asked.reference))[0].instances:
                    instance.keep(0)
                yield chunks.only("unload")
                return
            async with self._use(request, asked, None if asked.is_empty else "generation") as lease:
                if asked.is_empty:
                    yield chunks.only("load")
                    return
                async with lease.generate(partial(asked.prepare, body=body)) as run:
                    async for chunk in chunks.of(run.deltas, stream=asked.stream is not False):
                        yield chunk

        return await self._respond(request, asked, replies())

    @described("Embed texts", _Embedding)
    async def _embed(self, request: web.Request) -> web.Response:
        asked, arrived = await read_as(request, lambda body: parse(body, _Embedding)), time.monotonic_ns()
        texts = [text] if isinstance(text := asked.input or asked.prompt or [], str) else text
        async with self._use(request, asked, "embeddings") as lease:
            loaded = time.monotonic_ns()
            dimensions = min(max(asked.dimensions, -1), 2**31) if asked.dimensions else None
            outputs = (
                await lease.call(embedding_inputs(texts, asked.truncate is not False, dimensions)) if texts else {}
            )
        rows = outputs["embedding"].array() if texts else np.empty((0, 0))
        vectors = await without_blocking(
            rows.nbytes, lambda: [msgspec.Raw(msgspec.json.encode(r.tolist())) for r in rows]
        )
        if request.path.endswith("embeddings"):
            return json_response({"embedding": next(iter(vectors), [])})
        counts = {"total_duration": time.monotonic_ns() - arrived, "load_duration": loaded - arrived}
        counts["prompt_eval_count"] = sum(outputs["num_input_tokens"].values()) if texts else 0
        return json_response({"model": asked.model, "embeddings": vectors, **counts})

    @described("Pull and convert a model", Named)
    async def _pull(self, request: web.Request) -> web.StreamResponse:
        self._access.check_operator(request.remote, request.headers)
        asked = await _read_name(request)
        if names_gguf(asked.reference[-256:]):
            raise RequestError(f"{asked.reference} {GGUF}.", "model")

        async def statuses() -> AsyncGenerator[Json]:
            async with aclosing(pull(self._host, asked.reference)) as waits:
                async for _ in waits:
                    yield {"status": f"pulling and converting {asked.reference}"}
            yield {"status": "success"}

        return await self._respond(request, asked, statuses())

    @described("Delete a model", Named)
    async def _delete(self, request: web.Request) -> web.Response:
        self._access.check_operator(request.remote, request.headers)
        if not (reference := (await _read_name(request)).reference):
            raise RequestError("`model` is required.", "model")
        await remove(self._host, reference)
        return web.Response()

    @asynccontextmanager
    async def _use(self, request: web.Request, asked: Named, task: Task | None) -> AsyncIterator[Lease]:
        """Many clients send `keep_alive` with everything, so from anyone but an operator it is just ignored."""
        seconds = asked.keep_seconds
        async with self._host.use(asked.reference, task) as lease:
            if seconds is not None and self._access.is_operator(request.remote, request.headers):
                lease.instance.keep(seconds)
            yield lease

    async def _respond(self, request: web.Request, asked: Named, replies: AsyncGenerator[Json]) -> web.StreamResponse:
        """Each reply is a line; or without streaming, the last is the body."""

        async def lines() -> AsyncGenerator[bytes]:
            async for reply in replies:
                yield _line(reply)

        async with aclosing(replies):
            if asked.stream is False:
                return json_response([reply async for reply in replies][-1])
            return await stream_response(
                request, lines(), lambda failure: _line(self.error_body(failure)), "application/x-ndjson"
            )


async def _read_name(request: web.Request) -> Named:
    return await read_as(request, lambda body: parse(body, Named))


def _line(body: Json) -> bytes:
    return msgspec.json.encode(body) + b"\n"
