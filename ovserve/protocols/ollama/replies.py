"""Writes a reply as Ollama's chunks, or as one."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import UTC, datetime

from ovserve.chat.messages import decode_arguments
from ovserve.chat.replies import Delta
from ovserve.protocols.blocks import Block, BlockDelta, BlockStop, Finished, KeepAlive, read_blocks
from ovserve.protocols.http import Json
from ovserve.protocols.openai.replies import logprob_entries


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC).isoformat()


class Chunks:
    def __init__(self, model: str, *, chat: bool) -> None:
        self._model, self._chat, self._arrived = model, chat, time.monotonic_ns()
        self._logprobs: list[Json] = []  # that no chunk has carried yet

    def only(self, reason: str) -> Json:
        return self._chunk("", "", []) | {"done": True, "done_reason": reason}

    async def of(self, deltas: AsyncIterator[Delta], *, stream: bool) -> AsyncGenerator[Json]:
        loaded, first = time.monotonic_ns(), 0

        async def timed() -> AsyncGenerator[Delta]:
            nonlocal first
            async for delta in deltas:
                first = first or time.monotonic_ns() * bool(delta.tokens or delta.finish_reason)
                self._logprobs += logprob_entries(delta.logprobs)
                yield delta

        calls = 0
        async for step in read_blocks(timed()):
            match step:
                case KeepAlive() if stream:
                    yield self._chunk("", "", [])
                case BlockDelta(block, piece) if stream and block.kind != "call":
                    yield self._chunk(piece * (block.kind == "text"), piece * (block.kind == "reasoning"), [])
                case BlockStop(block) if stream and (whole := _calls([block], calls)):
                    calls += 1
                    yield self._chunk("", "", whole)
                case Finished(blocks, last):
                    unsent = [] if stream else blocks
                    text, thinking = (
                        "".join(b.text for b in unsent if b.kind == kind) for kind in ("text", "reasoning")
                    )
                    yield self._chunk(text, thinking, _calls(unsent, 0)) | self._ending(last, loaded, first)

    def _chunk(self, text: str, thinking: str, calls: list[Json]) -> Json:
        fields: Json = {"thinking": thinking} if thinking else {}
        message = {"role": "assistant", "content": text} | fields | ({"tool_calls": calls} if calls else {})
        own: Json = {"message": message} if self._chat else {"response": text} | fields
        if self._logprobs:
            own["logprobs"], self._logprobs = self._logprobs, []
        return {"model": self._model, "created_at": timestamp(), **own, "done": False}

    def _ending(self, last: Delta, loaded: int, first: int) -> Json:
        assert last.usage
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._arrived,
            "load_duration": loaded - self._arrived,
            "prompt_eval_count": last.usage.prompt_tokens,
            "prompt_eval_cached_count": last.usage.cached_tokens,
            "prompt_eval_duration": first - loaded,
            "eval_count": last.usage.completion_tokens,
            "eval_duration": time.monotonic_ns() - first,
        }


def _calls(blocks: list[Block], first_index: int) -> list[Json]:
    """Ollama has no way to mark a call as cut off, so such a one is left out."""
    decoded = [(block.call, decode_arguments(block.text)) for block in blocks if block.kind == "call"]
    whole = [(call, arguments) for call, arguments in decoded if arguments is not None]
    return [
        {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
        for index, (call, arguments) in enumerate(whole, first_index)
    ]
