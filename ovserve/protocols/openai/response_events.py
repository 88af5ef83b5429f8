"""Writes a reply as the Responses API's events. The last of them holds the whole response."""

import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator

from ovserve.chat.messages import decode_arguments
from ovserve.hosting.lease import Run
from ovserve.protocols.blocks import Block, BlockDelta, BlockStart, BlockStop, Finished, KeepAlive, read_blocks
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Json
from ovserve.protocols.openai.replies import logprob_entries
from ovserve.protocols.openai.response_items import TOOL_SEARCH
from ovserve.protocols.openai.response_requests import Callee, ResponseRequest

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseEvents:
    def __init__(self, request: ResponseRequest) -> None:
        self._request, self._key, self._numbers = request, uuid.uuid4().hex, itertools.count()
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)  # by block
        self._response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "truncation": "disabled",
        } | {
            name: default if request.body.get(name) is None else request.body[name] for name, default in _ECHOED.items()
        }

    async def of(self, run: Run) -> AsyncGenerator[Json]:
        options = run.generation.options
        self._response |= {
            "model": self._request.model or run.version.name,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response)
        async for step in read_blocks(run.deltas):
            match step:
                case KeepAlive():
                    yield self._event("in_progress", response=self._response)
                case BlockStart(block):
                    yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
                    if block.kind != "call":
                        yield self._about(block, "content_part.added", part=self._part(block, ""))
                case BlockDelta(block, piece, logprobs) if self._callee(block).kind == "function":
                    self._logprobs[block.index] += (entries := logprob_entries(logprobs))
                    yield self._about(block, f"{_STREAMS[block.kind]}.delta", entries, delta=piece)
                case BlockStop(block):
                    for event in self._endings(block):
                        yield event
                case Finished():
                    yield self._finish(step)

    def failed(self, failure: Failure) -> Json:
        error = {"code": failure.code or "server_error", "message": failure.message}
        return self._event("failed", response=self._response | {"status": "failed", "error": error})

    def _endings(self, block: Block) -> Iterator[Json]:
        item = self._item(block, done=True)
        if "input" in item:
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        elif block.kind != "call":
            yield self._about(block, f"{_STREAMS[block.kind]}.done", self._logprobs[block.index], text=block.text)
            yield self._about(block, "content_part.done", part=self._part(block, block.text))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finish(self, finished: Finished) -> Json:
        usage, cut = finished.last.usage, finished.last.finish_reason == "length"
        assert usage
        response = self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in finished.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        return self._event(str(response["status"]), response=response)

    def _item(self, block: Block, *, done: bool) -> Json:
        item: Json = {
            "id": self._id(block),
            "status": ("incomplete" if block.cut else "completed") if done else "in_progress",
        }
        if block.kind != "call":
            kind: Json = (
                {"type": "message", "role": "assistant"}
                if block.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
            return item | kind | {"content": [self._part(block, block.text)] if done else []}
        if (callee := self._callee(block)).kind == TOOL_SEARCH:
            search = {"call_id": block.call.id, "execution": "client", "arguments": decode_arguments(block.text) or {}}
            return item | {"type": "tool_search_call"} | search
        item |= {"call_id": block.call.id, "name": callee.name} | (
            {"namespace": callee.namespace} if callee.namespace else {}
        )
        if callee.kind == "custom":
            return item | {
                "type": "custom_tool_call",
                "input": str((decode_arguments(block.text) or {}).get("input", "")),
            }
        return item | {"type": "function_call", "arguments": block.text}

    def _callee(self, block: Block) -> Callee:
        return self._request.callees.get(block.call.name) or Callee(block.call.name)

    def _id(self, block: Block) -> str:
        return f"{ {'reasoning': 'rs', 'text': 'msg', 'call': 'fc'}[block.kind] }_{self._key}{block.index}"

    def _about(self, block: Block, name: str, logprobs: list[Json] | None = None, /, **fields: object) -> Json:
        place: Json = {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": logprobs or []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._id(block), output_index=block.index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part(self, block: Block, text: str) -> Json:
        more = {"annotations": [], "logprobs": self._logprobs[block.index][:]} if block.kind == "text" else {}
        return {"type": _STREAMS[block.kind], "text": text} | more
