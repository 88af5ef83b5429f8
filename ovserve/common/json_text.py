"""Decodes a client's JSON, after counting what it would inflate to."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from ovserve.common.allowance import spend
from ovserve.errors import RequestError

Data = bytes | bytearray | memoryview
# Decoding holds the GIL from start to end, so these bound how long everything else waits.
MAX_VALUES, MAX_CONTAINERS = 2_000_000, 400_000
# With the copies that checking a request makes.
_VALUE_BYTES, _CONTAINER_BYTES = 120, 500
_PIECE_BYTES = 128 << 10
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


@dataclass(frozen=True)
class Census:
    size: int = 0
    values: int = 0  # keys count too
    arrays: int = 0
    objects: int = 0
    strings: int = 0
    wide: bool = False  # one character past Latin-1 can make all of a string's four bytes wide

    @classmethod
    def of(cls, data: Data) -> "Census":
        """In pieces, between which other threads get their turn."""
        values = arrays = objects = quotes = 0
        wide, view, carried = False, memoryview(data), b""
        for start in range(0, len(view), _PIECE_BYTES):
            piece = carried + view[start : start + _PIECE_BYTES]
            wide = wide or not piece.isascii() or b"\\u" in piece
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            carried, parts = b"\\" * piece.endswith(b"\\"), piece.split(b'"')
            outside = b"".join(parts[quotes % 2 :: 2])
            quotes += len(parts) - 1
            values += outside.count(b",") + outside.count(b":")
            arrays, objects = arrays + outside.count(b"["), objects + outside.count(b"{")
        return cls(len(view), values + arrays + objects, arrays, objects, quotes // 2, wide)

    def admit(self) -> None:
        if self.values > MAX_VALUES or self.arrays + self.objects > MAX_CONTAINERS:
            raise RequestError(
                f"JSON may have {MAX_VALUES:,} keys and values, of which {MAX_CONTAINERS:,} may be arrays or objects."
            )
        containers = self.arrays + self.objects
        spend(self.size * (5 if self.wide else 1) + self.values * _VALUE_BYTES + containers * _CONTAINER_BYTES)


def decode_json(data: Data | str, kind: Any = Any) -> Any:
    """Raises as msgspec does, or a `RequestError` if there is too much of it."""
    data = data.encode(errors="replace") if isinstance(data, str) else data
    Census.of(data).admit()
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        # JavaScript cuts strings in the middle of an emoji, and such a text comes back in every later turn.
        if not _SURROGATE.search(data):
            raise
    spend(len(data))
    mended = bytearray(data)
    for match in _ESCAPES.finditer(data):
        if match[1]:
            mended[match.start() : match.end()] = rb"\ufffd"
    return msgspec.json.decode(mended, type=kind)
