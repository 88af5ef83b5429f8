"""Tensors in KServe's REST bodies: JSON, with raw bytes after it if a header says so."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ovserve.errors import RequestError
from ovserve.protocols.http import Json
from ovserve.protocols.kserve.service import Answer, Inference
from ovserve.tensors import Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"


class _InputParameters(Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    shared_memory_region: str | None = None


class _Input(Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**31)], ...], Meta(max_length=32)]
    data: list[Any] | None = None
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)


class _Output(Struct):
    name: str
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


class Body(Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class Exchange:
    """A request, and how it wants its answer."""

    inference: Inference
    body: Body

    @classmethod
    def read(cls, reference: str, data: bytes, header_length: str | None) -> "Exchange":
        if header_length is not None and not (header_length.isdecimal() and int(header_length[:20]) <= len(data)):
            raise RequestError(f"{HEADER_LENGTH} must be a length within the body.")
        offset = len(data) if header_length is None else int(header_length)
        try:
            body = msgspec.json.decode(memoryview(data)[:offset], type=Body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(f"The body is not an inference request in JSON: {error}.") from error
        inputs = {}
        for entry in body.inputs:
            if entry.parameters.shared_memory_region:
                raise RequestError("Shared memory is not supported.", "inputs")
            if (size := entry.parameters.binary_data_size) is None:
                inputs[entry.name] = Tensor.of_values(entry.name, entry.datatype, entry.shape, entry.data or [])
            else:
                inputs[entry.name] = Tensor(entry.datatype, entry.shape, data[offset : (offset := offset + size)])
        if offset != len(data) or len(inputs) != len(body.inputs):
            raise RequestError("The inputs repeat a name, or their sizes don't add up to the body's.", "inputs")
        for output in body.outputs or []:
            if other := next((name for name in output.parameters if name != "binary_data"), None):
                raise RequestError(f"`{other}` is not supported for an output.", "outputs")
        outputs = tuple(output.name for output in body.outputs or [])
        return cls(Inference(reference, inputs, body.parameters or {}, outputs), body)

    def write(self, answer: Answer) -> tuple[bytes, list[bytes]]:
        """The JSON, and the raw tensors that follow it."""
        asked = {output.name: output.parameters for output in self.body.outputs or []}
        all_binary, entries, blobs = self.inference.parameters.get("binary_data_output"), list[Json](), []
        for name, tensor in answer.outputs.items():
            entries.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape})
            if asked.get(name, {}).get("binary_data", all_binary):
                entries[-1]["parameters"] = {"binary_data_size": len(tensor.data)}
                blobs.append(tensor.data)
            else:
                entries[-1]["data"] = tensor.values()
        header = {"model_name": answer.version.name, "model_version": str(answer.version.number), "outputs": entries}
        return msgspec.json.encode(header | ({"id": self.body.id} if self.body.id else {})), blobs
