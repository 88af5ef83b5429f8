"""A reply as a run of blocks, each of thinking, text or one call. Anthropic's and the Responses API stream it so."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from ovserve.chat.replies import CallDelta, Delta, Logprob

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: CallDelta = field(default_factory=lambda: CallDelta(0))  # with its id and name
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # the reply reached its length here

    @property
    def text(self) -> str:
        """A call's text is its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class BlockStart:
    block: Block


@dataclass(frozen=True)
class BlockDelta:
    block: Block
    piece: str
    logprobs: list[Logprob]  # of the tokens since the last piece


@dataclass(frozen=True)
class BlockStop:
    block: Block


@dataclass(frozen=True)
class KeepAlive:
    """The prompt is still in prefill, or other requests have their turn."""


@dataclass(frozen=True)
class Finished:
    blocks: list[Block]
    last: Delta


BlockEvent = BlockStart | BlockDelta | BlockStop | KeepAlive | Finished


async def read_blocks(deltas: AsyncIterator[Delta]) -> AsyncGenerator[BlockEvent]:
    blocks: list[Block] = []
    logprobs: list[Logprob] = []
    async for delta in deltas:
        if not delta.tokens:
            yield KeepAlive()
        logprobs += delta.logprobs
        pieces: list[tuple[Kind, str, CallDelta | None]] = [("reasoning", delta.reasoning, None)]
        # One token may end a call and begin a text, or end a text and begin a call.
        pieces += [("call", call.arguments, None) for call in delta.tool_calls if not call.id]
        pieces += [("text", delta.text, None), *(("call", c.arguments, c) for c in delta.tool_calls if c.id)]
        for kind, piece, call in pieces:
            if call or (piece and not (blocks and blocks[-1].kind == kind)):
                if blocks:
                    yield BlockStop(blocks[-1])
                blocks.append(Block(len(blocks), kind, call or CallDelta(0)))
                yield BlockStart(blocks[-1])
            if piece:
                blocks[-1].pieces.append(piece)
                yield BlockDelta(blocks[-1], piece, logprobs)
                logprobs = []
        if delta.finish_reason:
            if blocks:
                blocks[-1].cut = delta.finish_reason == "length"
                yield BlockStop(blocks[-1])
            yield Finished(blocks, delta)
