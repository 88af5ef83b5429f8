"""What a server and its worker tell each other: one line of JSON for each message, over a pair of pipes."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec
from msgspec import Struct

from ovserve.engine.events import Sampled
from ovserve.request import Options
from ovserve.settings import Settings


class Load(Struct, tag=True):
    folder: str
    settings: Settings
    log_level: int


class Submit(Struct, tag=True):
    id: int
    prompt: list[int]
    options: Options
    index: int


class Abort(Struct, tag=True):
    id: int


class Loaded(Struct, tag=True):
    context_length: int


class Refused(Struct, tag=True):
    message: str


class Token(Struct, tag=True):
    id: int
    sampled: Sampled


class Failed(Struct, tag=True):
    id: int
    message: str


_DECODER = msgspec.json.Decoder(Load | Submit | Abort | Loaded | Refused | Token | Failed)


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing, self._lock = incoming, outgoing, threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        """Ends when the other process does. A killed one may leave half a line."""
        return (_DECODER.decode(line) for line in self._incoming if line.endswith(b"\n"))

    def send(self, message: Struct) -> None:
        """That the other process has gone shows on the incoming side."""
        with self._lock, suppress(OSError, ValueError):
            self._outgoing.write(msgspec.json.encode(message) + b"\n")
            self._outgoing.flush()
