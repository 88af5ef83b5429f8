"""Tensors in KServe's REST bodies: JSON, with raw bytes after it if a header says so."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ovserve.common.allowance import spend
from ovserve.common.json_text import Census
from ovserve.common.tensors import TEXT, Tensor, dtype_of
from ovserve.errors import RequestError
from ovserve.protocols.http import Json
from ovserve.protocols.kserve.service import InferenceRequest, InferenceResponse

HEADER_LENGTH = "Inference-Header-Content-Length"
# Numbers are converted this many bytes at a time, as they take tens of times more as Python's objects.
_PIECE_BYTES = 256 << 10
_COMMA = re.compile(b",")
_NUMBER_BYTES, _TEXT_COPIES = 25, 16


class _InputParameters(Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    shared_memory_region: str | None = None


class _Input(Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**31)], ...], Meta(max_length=32)]
    data: list[Any] | None = None
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)


class _UnreadInput(Struct):
    datatype: str
    data: msgspec.Raw = msgspec.Raw()


class _Outline(Struct):
    inputs: list[_UnreadInput]


class _Output(Struct):
    name: str
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


class Body(Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None


class _RawInput(_Input):
    data: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]


class _Unread(Body):
    inputs: list[_RawInput]  # type: ignore[assignment]


@dataclass(frozen=True)
class RestRequest:
    """A request, and how it wants its response."""

    inference: InferenceRequest
    body: Body

    @classmethod
    def read(cls, reference: str, data: bytes | bytearray, header_length: str | None) -> "RestRequest":
        if header_length is not None and not (header_length.isdecimal() and int(header_length[:20]) <= len(data)):
            raise RequestError(f"{HEADER_LENGTH} must be a length within the body.")
        offset = len(data) if header_length is None else int(header_length)
        view = memoryview(data)
        try:
            body, numbers = _read_header(view[:offset])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(f"The body is not an inference request in JSON: {error}.") from error
        inputs = {}
        for index, entry in enumerate(body.inputs):
            if entry.parameters.shared_memory_region:
                raise RequestError("Shared memory is not supported.", "inputs")
            if (size := entry.parameters.binary_data_size) is not None:
                spend(len(blob := view[offset : (offset := offset + size)]))
                inputs[entry.name] = Tensor(entry.datatype, entry.shape, bytes(blob))
            elif index in numbers:
                inputs[entry.name] = Tensor(entry.datatype, entry.shape, _read_numbers(entry, numbers[index]))
            else:
                texts = (value for value in _flat(entry.data or []) if isinstance(value, str))
                if entry.datatype != TEXT and any(True for _ in texts):  # NumPy would pad each to the longest
                    raise _not_an_array(entry)
                inputs[entry.name] = Tensor.of_values(entry.name, entry.datatype, entry.shape, entry.data or [])
        if offset != len(data) or len(inputs) != len(body.inputs):
            raise RequestError("The inputs repeat a name, or their sizes don't add up to the body's.", "inputs")
        for output in body.outputs or []:
            if other := next((name for name in output.parameters if name != "binary_data"), None):
                raise RequestError(f"`{other}` is not supported for an output.", "outputs")
        outputs = tuple(output.name for output in body.outputs or [])
        return cls(InferenceRequest(reference, inputs, body.parameters or {}, outputs), body)

    def write(self, response: InferenceResponse) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if raw tensors follow that."""
        asked = {output.name: output.parameters for output in self.body.outputs or []}
        all_binary, entries, blobs = self.inference.parameters.get("binary_data_output"), list[Json](), []
        for name, tensor in response.outputs.items():
            entries.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape})
            if asked.get(name, {}).get("binary_data", all_binary):
                entries[-1]["parameters"] = {"binary_data_size": len(tensor.data)}
                blobs.append(tensor.data)
            else:
                entries[-1]["data"] = _write_values(tensor)
        header = {
            "model_name": response.version.name,
            "model_version": str(response.version.number),
            "outputs": entries,
        }
        written = msgspec.json.encode(header | ({"id": self.body.id} if self.body.id else {}))
        spend(sum(map(len, blobs)))
        return (b"".join([written, *blobs]), len(written)) if blobs else (written, None)


def _read_header(text: memoryview) -> tuple[Body, dict[int, memoryview]]:
    """Long arrays of numbers are left as text, by their input's index. They don't count toward JSON's limits."""
    census = Census.of(text)
    if len(text) <= _PIECE_BYTES:
        census.admit()
        return msgspec.json.decode(text, type=Body), {}
    Census(0, census.strings + census.objects, 0, census.objects).admit()
    entries = msgspec.json.decode(text, type=_Outline).inputs
    numbers = {
        index: memoryview(entry.data)
        for index, entry in enumerate(entries)
        if entry.datatype != TEXT and len(entry.data) > _PIECE_BYTES
    }
    for array in map(Census.of, numbers.values()):
        census = replace(
            census,
            size=census.size - array.size,
            values=census.values - array.values,
            arrays=census.arrays - array.arrays,
        )
    census.admit()
    unread = msgspec.json.decode(text, type=_Unread)
    inputs = [
        _Input(
            entry.name,
            entry.datatype,
            entry.shape,
            None if index in numbers else msgspec.json.decode(entry.data, type=list | None),
            entry.parameters,
        )
        for index, entry in enumerate(unread.inputs)
    ]
    return Body(inputs, unread.id, unread.outputs, unread.parameters), numbers


def _read_numbers(entry: _Input, text: memoryview) -> bytes:
    """However they are nested, they are in row-major order."""
    pieces, start, width = [], 0, dtype_of(entry.datatype).itemsize
    spend(2 * (Census.of(text).values + 1) * width)
    while start < len(text):
        end = found.start() if (found := _COMMA.search(text, start + _PIECE_BYTES)) else len(text)
        piece = bytes(text[start:end]).translate(None, b"[]")
        try:
            values = msgspec.json.decode(b"[%b]" % piece, type=list[bool | int | float])
        except msgspec.DecodeError as error:
            raise _not_an_array(entry) from error
        pieces.append(Tensor.of_values(entry.name, entry.datatype, (len(values),), values).data)
        start = end + 1
    return b"".join(pieces)


def _write_values(tensor: Tensor) -> msgspec.Raw | list:
    if tensor.datatype == TEXT:
        spend(len(tensor.data) * _TEXT_COPIES)
        return tensor.values()
    flat, step = tensor.array().ravel(), _PIECE_BYTES // _NUMBER_BYTES
    spend(2 * len(flat) * (_NUMBER_BYTES if flat.itemsize > 1 else 6))
    text = bytearray(b"[")
    for start in range(0, len(flat), step):
        text += b"," * bool(start) + msgspec.json.encode(flat[start : start + step].tolist())[1:-1]
    text += b"]"
    return msgspec.Raw(text)


def _flat(values: list) -> Iterator[Any]:
    rows = [values]
    while rows:
        for value in rows.pop():
            if isinstance(value, list):
                rows.append(value)
            else:
                yield value


def _not_an_array(entry: _Input) -> RequestError:
    return RequestError(f"The data of `{entry.name}` must be an array of {entry.datatype} values.", "inputs")
