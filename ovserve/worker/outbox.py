"""Messages on their way to a worker. One is encoded only when the pipe has room, so a full pipe holds no copies."""

import asyncio
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from msgspec import Struct, structs

from ovserve.common.events import Prompt
from ovserve.worker import messages
from ovserve.worker.messages import Abort, Call, Pixels, Submit

_PIECE_BYTES = 1 << 20


class Outbox:
    def __init__(self, pipe: asyncio.StreamWriter) -> None:
        self._pipe = pipe
        self._unsent: dict[object, Struct] = {}  # requests by their number
        self._last_prompt: weakref.ref[Prompt] | None = None
        self._writer: asyncio.Task[None] | None = None

    def send(self, message: Struct) -> None:
        if self._pipe.is_closing():
            return
        self._unsent[message.id if isinstance(message, Submit | Call) else object()] = message
        if not self._writer:
            pieces = self._pieces()
            for piece in pieces:
                self._pipe.write(piece)
                if self._pipe.transport.get_write_buffer_size() > _PIECE_BYTES // 2:
                    self._writer = asyncio.create_task(self._write(pieces))
                    break

    def abort(self, number: int) -> None:
        if self._unsent.pop(number, None) is None:
            self.send(Abort(number))

    def close(self) -> None:
        self._unsent.clear()
        if self._writer:
            self._writer.cancel()

    async def _write(self, pieces: Iterator[memoryview]) -> None:
        with suppress(ConnectionError):  # that the worker has gone shows on the incoming side
            await self._pipe.drain()
            for piece in pieces:
                self._pipe.write(piece)
                await self._pipe.drain()
        self._writer = None

    def _pieces(self) -> Iterator[memoryview]:
        while self._unsent and not self._pipe.is_closing():
            for message in self._parts(self._unsent.pop(next(iter(self._unsent)))):
                frame = memoryview(messages.encode(message))
                yield from (frame[start : start + _PIECE_BYTES] for start in range(0, len(frame), _PIECE_BYTES))

    def _parts(self, message: Struct) -> Iterator[Struct]:
        if isinstance(message, Abort):
            self._last_prompt = None
        elif isinstance(message, Submit) and (prompt := message.prompt):
            if self._last_prompt and self._last_prompt() is prompt:
                message = structs.replace(message, prompt=None)
            elif prompt.images:
                yield from (Pixels(image.pixels) for image in prompt.images)
                bare = tuple(replace(image, pixels=b"") for image in prompt.images)
                message = structs.replace(message, prompt=replace(prompt, images=bare))
            self._last_prompt = weakref.ref(prompt)
        yield message
