"""OpenAI's routes, under /v1 and under OVMS's /v3."""

import time
import uuid
from collections.abc import AsyncGenerator

from aiohttp import web

from ovserve.chat.history import SentMessages
from ovserve.chat.response_format import SentResponseFormat
from ovserve.chat.tools import SentTools
from ovserve.common.request import Chat, SamplingParams
from ovserve.common.sampling import Sampling
from ovserve.errors import ContextLengthError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.lease import Prepare, Run
from ovserve.hosting.model import Model
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import (
    KEEP_ALIVE,
    Json,
    event,
    json_response,
    named_event,
    read_as,
    read_json,
    stream_response,
    without_blocking,
)
from ovserve.protocols.openai import encoders, replies, requests, response_requests
from ovserve.protocols.openai.replies import ChatChoices, CompletionChoices
from ovserve.protocols.openai.requests import Envelope
from ovserve.protocols.openai.response_events import ResponseEvents
from ovserve.protocols.openapi import described

_DONE = b"data: [DONE]\n\n"
_BYTES_FOR_A_LOGPROB = 500
# As the clients of vLLM, OpenRouter, Groq and Anthropic look for it.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")
_Choices = type[ChatChoices | CompletionChoices]


class OpenAiAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        gets = {"models": self._models, "models/{name:.+}": self._model}
        posts = {
            "chat/completions": self._chat,
            "completions": self._complete,
            "responses": self._create_response,
            "embeddings": self._embed,
            "rerank": self._rerank,
        }
        return [
            route(f"{prefix}/{path}", handler)
            for prefix in ("/v1", "/v3", "/v3/v1")
            for route, handlers in ((web.get, gets), (web.post, posts))
            for path, handler in handlers.items()
        ]

    def error_body(self, failure: Failure) -> Json:
        return error_body(failure)

    @described("List the models")
    async def _models(self, _request: web.Request) -> web.Response:
        models = await self._host.offered()
        return json_response({"object": "list", "data": [await _describe(model.name, model, None) for model in models]})

    @described("Describe a model")
    async def _model(self, request: web.Request) -> web.Response:
        model, number = await self._host.find(name := request.match_info["name"])
        return json_response(await _describe(name, model, number))

    @described("Embed texts", encoders.Embedding)
    async def _embed(self, request: web.Request) -> web.Response:
        return json_response(await encoders.embed(self._host, await read_json(request)))

    @described("Rank documents", encoders.Rerank)
    async def _rerank(self, request: web.Request) -> web.Response:
        return json_response(await encoders.rerank(self._host, await read_json(request)))

    @described(
        "Answer a chat",
        Envelope,
        SamplingParams,
        Chat,
        SentMessages,
        SentTools,
        SentResponseFormat,
        requests.ChatFields,
    )
    async def _chat(self, request: web.Request) -> web.StreamResponse:
        envelope, chat, options = await read_as(request, requests.read_chat)
        return await self._respond(request, envelope, lambda model: model.chat(chat, options), ChatChoices)

    @described("Continue prompts", Envelope, requests.CompletionFields, SamplingParams, SentResponseFormat)
    async def _complete(self, request: web.Request) -> web.StreamResponse:
        envelope, prompts, options = await read_as(request, requests.read_completion)
        return await self._respond(request, envelope, lambda model: model.complete(prompts, options), CompletionChoices)

    @described("Create a response", Sampling, response_requests.Body)
    async def _create_response(self, request: web.Request) -> web.StreamResponse:
        asked = await read_as(request, response_requests.read)
        generating = self._host.generate(asked.model, lambda model: model.chat(asked.chat, asked.options))
        writer = ResponseEvents(asked)

        async def events() -> AsyncGenerator[bytes]:
            try:
                async with generating as run:
                    async for body in writer.of(run):
                        yield named_event(body)
            except ContextLengthError:
                # Codex shortens a chat only if this error comes inside the stream, and a first piece begins that.
                if request.headers.get("originator", "").startswith("codex"):
                    yield b""
                raise

        if asked.stream:
            return await stream_response(request, events(), lambda failure: named_event(writer.failed(failure)))
        async with generating as run:
            return json_response([body async for body in writer.of(run) if "response" in body][-1]["response"])

    async def _respond(
        self, request: web.Request, envelope: Envelope, prepare: Prepare, kind: _Choices
    ) -> web.StreamResponse:
        if envelope.stream:
            events = self._events(envelope, prepare, kind)
            return await stream_response(request, events, lambda failure: event(self.error_body(failure)) + _DONE)
        async with self._host.generate(envelope.model, prepare) as run:
            completion = await run.completion()
        header = _header(envelope, run, kind) | {"usage": replies.usage(completion.usage)}

        def write() -> web.Response:
            return json_response(header | kind(run.generation.options).whole(completion))

        logprobs = sum(len(reply.logprobs) + len(reply.prompt_logprobs) for reply in completion.choices)
        return await without_blocking(logprobs * _BYTES_FOR_A_LOGPROB, write)

    async def _events(self, envelope: Envelope, prepare: Prepare, kind: _Choices) -> AsyncGenerator[bytes]:
        async with self._host.generate(envelope.model, prepare) as run:
            header, choices = _header(envelope, run, kind), kind(run.generation.options)
            yield b""
            async for delta in run.deltas:
                if not delta.tokens:
                    yield KEEP_ALIVE
                if not delta.is_silent:
                    yield event(header | {"choices": [choices.chunk(delta)]})
                if delta.usage and envelope.stream_options and envelope.stream_options.include_usage:
                    yield event(header | {"choices": [], "usage": replies.usage(delta.usage)})
        yield _DONE


def error_body(failure: Failure) -> Json:
    kind = "rate_limit_error" if failure.status == 429 else "invalid_request_error"
    kind = "server_error" if failure.status >= 500 else kind
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}


def _header(envelope: Envelope, run: Run, kind: _Choices) -> Json:
    return {
        "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
        "object": kind.chunk_object if envelope.stream else kind.whole_object,
        "created": int(time.time()),
        "model": envelope.model or run.version.name,
        "system_fingerprint": str(run.version),
    }


async def _describe(name: str, model: Model, number: int | None) -> Json:
    context = await model.context_length(candidate := model.find(number))
    described = {"id": name, "object": "model", "created": int(candidate.modified), "owned_by": "ovserve"}
    return described | (dict.fromkeys(_CONTEXT_FIELDS, context) if context else {})
