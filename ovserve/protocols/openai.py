"""OpenAI's chat, completion and model routes."""

import asyncio
import time
import uuid
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import web

from ovserve.chat.generation import Generation
from ovserve.chat.replies import collect
from ovserve.errors import EngineError
from ovserve.protocols import openai_errors, openai_replies, openai_requests
from ovserve.protocols.host import ModelHost
from ovserve.protocols.openai_replies import ChatChoices, CompletionChoices, Json
from ovserve.protocols.openai_requests import Envelope
from ovserve.repository.repository import Version
from ovserve.request import Chat, parse


class OpenAiAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._complete),
        ]

    async def _models(self, _request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [_describe(*named) for named in self._host.offered().items()]})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return _json(_describe(name, self._host.find(name)))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, envelope, version = await self._read(request)
        chat, options = parse(body, Chat), openai_requests.chat_options(body)
        generation = await asyncio.to_thread((await self._host.load(version)).chat, chat, options)
        return await _respond(request, envelope, generation, ChatChoices)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body, envelope, version = await self._read(request)
        prompts, options = openai_requests.completion_prompts(body), openai_requests.completion_options(body)
        generation = await asyncio.to_thread((await self._host.load(version)).complete, prompts, options)
        return await _respond(request, envelope, generation, CompletionChoices)

    async def _read(self, request: web.Request) -> tuple[Json, Envelope, Version]:
        body = openai_requests.read_body(await request.read())
        envelope = parse(body, Envelope)
        version = self._host.find(envelope.model)
        envelope.model = envelope.model or version.name
        return body, envelope, version


async def _respond(
    request: web.Request, envelope: Envelope, generation: Generation, kind: type[ChatChoices | CompletionChoices]
) -> web.StreamResponse:
    choices = kind(logprobs=generation.options.logprobs is not None)
    header = {
        "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
        "object": kind.chunk_object if envelope.stream else kind.whole_object,
        "created": int(time.time()),
        "model": envelope.model,
    }
    async with aclosing(generation.stream_async()) as deltas:
        if not envelope.stream:
            completion = collect([delta async for delta in deltas])
            whole = [choices.whole(index, reply) for index, reply in enumerate(completion.choices)]
            return _json(header | {"choices": whole, "usage": openai_replies.usage(completion.usage)})

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await response.prepare(request)
        try:
            async for delta in deltas:
                if delta.text or delta.reasoning or delta.logprobs or delta.finish_reason:
                    await response.write(_event(header | {"choices": [choices.chunk(delta)]}))
                if delta.usage and envelope.stream_options and envelope.stream_options.include_usage:
                    await response.write(_event(header | {"choices": [], "usage": openai_replies.usage(delta.usage)}))
        except EngineError as error:
            await response.write(_event(openai_errors.describe(error)[1]))
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def _describe(name: str, version: Version) -> Json:
    return {"id": name, "object": "model", "created": int(version.folder.stat().st_mtime), "owned_by": "ovserve"}


def _json(body: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


def _event(body: Any) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
