"""Receives gRPC's messages within the memory budget. gRPC doesn't tell a message's size until all of it has come."""

import asyncio
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ovserve.common.allowance import spend
from ovserve.errors import OverloadedError, RequestError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.request_budget import current_account
from ovserve.protocols.grpc_connections import Inflow, Peer, read_peer
from ovserve.protocols.http import without_blocking

_CHECK_SECONDS, _SLACK_BYTES, _FLOOD_BYTES = 0.01, 8 << 20, 256 << 10
_MOST_FIELDS, _FIELD_BYTES = 200_000, 300
_SHORT_BYTES, _SHORT_COPIES = 1 << 10, 100
# Protobuf's arrays double as they grow, and keep what they have outgrown.
_BYTES_COPIES, _FLOAT_COPIES, _VARINT_COPIES = 3, 4, 32
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


class Intake:
    def __init__(self, host: ModelHost, most_reads: int) -> None:
        self._host, self._most_reads = host, most_reads
        self._reads: dict[asyncio.Future[Any], tuple[Peer, float]] = {}  # by what refuses each; with when it began
        self._inflow = Inflow()
        self._watcher: asyncio.Task[None] | None = None

    async def receive(self, context: Any) -> bytes | None:
        """None at the end of a stream."""
        # A read is never cancelled, as grpcio would leak its message. It ends by itself when the call does.
        read, refusal = asyncio.ensure_future(context.read()), asyncio.get_running_loop().create_future()
        read.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._reads[refusal] = (peer := read_peer(context.peer())), time.monotonic()
        if len(self._reads) > self._most_reads:  # the call that has been silent longest is evicted
            self._refuse(next(iter(self._reads)))
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([read, refusal], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._reads.pop(refusal, None)
        if not read.done():
            del read  # or the error would keep its message
            raise OverloadedError("The server's memory is taken up by other messages; try again shortly.")
        if (data := read.result()) is grpc.aio.EOF:
            return None
        self._inflow.deliver(peer, len(data))
        return data

    def _refuse(self, refusal: asyncio.Future[None]) -> None:
        del self._reads[refusal]
        refusal.set_result(None)

    async def _watch(self) -> None:
        """Messages on their way show only in the process's size.

        If that grows too far, the younger half are refused of the calls whose connections are bringing much in.
        """
        memory = self._host.memory_monitor
        lowest, _ = memory.uncounted()
        while self._reads:
            await asyncio.sleep(_CHECK_SECONDS)
            size, room = memory.uncounted()
            lowest, allowed = min(lowest, size), max(room // 3, _SLACK_BYTES)  # a message is copied twice at its end
            if size - lowest < _SLACK_BYTES // 2:
                self._inflow = Inflow()
                continue
            late = {
                each: peer for each, (peer, begun) in self._reads.items() if time.monotonic() - begun > _CHECK_SECONDS
            }
            flooding = {peer for peer in set(late.values()) if self._inflow.of(peer) > _FLOOD_BYTES}
            if size - lowest > allowed and (large := [each for each, peer in late.items() if peer in flooding]):
                for refusal in large[len(large) // 2 :]:
                    self._refuse(refusal)
                lowest = size - allowed + _SLACK_BYTES // 2  # the next go if it goes on growing


async def parse_message(kind: Any, data: bytes | None) -> Any:
    if data is None:
        raise RequestError("The call has no message.")
    # It can't wait for this much, as it is in memory already.
    current_account().spend(len(data))

    def parse() -> Any:
        try:
            spend(
                len(data) * _SHORT_COPIES if len(data) < _SHORT_BYTES else _SizeEstimator(data).weigh(kind.DESCRIPTOR)
            )
            return kind.FromString(data)
        except (DecodeError, IndexError) as error:
            raise RequestError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from error

    message = await without_blocking(len(data), parse)
    current_account().refund(len(data))
    return message


class _SizeEstimator:
    """Finds what a message would take once parsed, by walking its fields without reading their values."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._fields = data, 0, 0

    def weigh(self, descriptor: Any, end: int | None = None) -> int:
        size, end = 0, len(self._data) if end is None else end
        while self._at < end:
            self._fields += 1
            if self._fields > _MOST_FIELDS:
                raise RequestError(f"A message may have {_MOST_FIELDS:,} fields; send tensors in `raw_input_contents`.")
            number, wire_type = divmod(self._varint(), 8)
            size += _FIELD_BYTES
            if wire_type == _VARINT:
                self._varint()
            elif wire_type in (_FIXED_64, _FIXED_32):
                self._at += 8 if wire_type == _FIXED_64 else 4
            elif wire_type != _SIZED or (length := self._varint()) > end - self._at:
                raise DecodeError
            elif (field := descriptor.fields_by_number.get(number)) and field.message_type:
                size += self.weigh(field.message_type, self._at + length)
            else:
                self._at += length
                size += length * _copies(field)
        return size

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte, self._at = self._data[self._at], self._at + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise DecodeError


def _copies(field: Any) -> int:
    if not field or field.type in (field.TYPE_BYTES, field.TYPE_STRING):
        return _BYTES_COPIES
    return _FLOAT_COPIES if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else _VARINT_COPIES
