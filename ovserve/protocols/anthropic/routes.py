"""Anthropic's routes."""

import uuid
from collections.abc import AsyncGenerator

from aiohttp import web

from ovserve.chat.messages import decode_arguments
from ovserve.hosting.host import ModelHost
from ovserve.hosting.lease import Run
from ovserve.protocols.anthropic import requests
from ovserve.protocols.anthropic.requests import MessageRequest
from ovserve.protocols.blocks import Block, BlockDelta, BlockStart, BlockStop, Finished, KeepAlive, read_blocks
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Json, json_response, named_event, read_as, stream_response
from ovserve.protocols.openapi import described

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._create), web.post("/v1/messages/count_tokens", self._count)]

    def error_body(self, failure: Failure) -> Json:
        error = {"type": _ERRORS.get(failure.status, "invalid_request_error"), "message": failure.message}
        return {"type": "error", "error": error}

    @described("Count a chat's tokens", requests.Body)
    async def _count(self, request: web.Request) -> web.Response:
        asked = await read_as(request, requests.read)
        async with self._host.use(asked.model, "generation") as lease:
            prompt = await lease.read(lambda model: model.prompt(asked.chat))
        return json_response({"input_tokens": len(prompt.tokens)})

    @described("Create a message", requests.Body)
    async def _create(self, request: web.Request) -> web.StreamResponse:
        asked = await read_as(request, requests.read)
        generating = self._host.generate(asked.model, lambda model: model.chat(asked.chat, asked.options))

        async def events() -> AsyncGenerator[bytes]:
            async with generating as run:
                yield named_event({"type": "message_start", "message": _message(asked, run)})
                async for step in read_blocks(run.deltas):
                    yield named_event(_event(step))
            yield named_event({"type": "message_stop"})

        if asked.stream:
            return await stream_response(request, events(), lambda failure: named_event(self.error_body(failure)))
        async with generating as run:
            (finished,) = [step async for step in read_blocks(run.deltas) if isinstance(step, Finished)]
        content = [_content(block) for block in finished.blocks]
        return json_response(_message(asked, run) | {"content": content, "usage": _usage(finished)} | _ending(finished))


def _message(asked: MessageRequest, run: Run) -> Json:
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": asked.model or run.version.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": run.generation.prompt_tokens, "output_tokens": 0},
    }


def _event(step: BlockStart | BlockDelta | BlockStop | KeepAlive | Finished) -> Json:
    match step:
        case BlockStart(block):
            return {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        case BlockDelta(block, piece):
            kind, field = _DELTAS[block.kind]
            return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}
        case BlockStop(block):
            return {"type": "content_block_stop", "index": block.index}
        case Finished():
            return {"type": "message_delta", "delta": _ending(step), "usage": _usage(step)}
    return {"type": "ping"}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": decode_arguments(block.text) or {},
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(finished: Finished) -> Json:
    stop = finished.last.stop_string
    return {
        "stop_reason": "stop_sequence" if stop else _STOP_REASONS[finished.last.finish_reason or "stop"],
        "stop_sequence": stop,
    }


def _usage(finished: Finished) -> Json:
    usage = finished.last.usage
    assert usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
