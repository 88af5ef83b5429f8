"""Tensors in KServe's gRPC messages."""

from typing import Any

from ovserve.common.allowance import spend
from ovserve.common.tensors import TEXT, Tensor, dtype_of
from ovserve.errors import RequestError
from ovserve.protocols.kserve.service import InferenceRequest, InferenceResponse, reference

_PIECE_VALUES = 32 << 10


def read_inference(request: Any) -> InferenceRequest:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError("`raw_input_contents` must have one entry for each input.", "inputs")
    inputs = {}
    for index, entry in enumerate(request.inputs):
        if "shared_memory_region" in entry.parameters:
            raise RequestError("Shared memory is not supported.", "inputs")
        if entry.name in inputs:
            raise RequestError(f"The input `{entry.name}` is given twice.", "inputs")
        if raw:
            inputs[entry.name] = Tensor(entry.datatype, tuple(entry.shape), raw[index])
        else:
            inputs[entry.name] = Tensor(entry.datatype, tuple(entry.shape), _read_contents(entry))
    for output in request.outputs:
        if other := next(iter(output.parameters), None):
            raise RequestError(f"`{other}` is not supported for an output.", "outputs")
    name, outputs = reference(request.model_name, request.model_version), tuple(entry.name for entry in request.outputs)
    return InferenceRequest(name, inputs, read_parameters(request.parameters), outputs)


def _read_contents(entry: Any) -> bytes:
    """A piece at a time, as numbers take tens of times more as Python's objects."""
    pieces = []
    for field, contents in entry.contents.ListFields():
        if (field.type == field.TYPE_BYTES) != (entry.datatype == TEXT):
            raise RequestError(f"The data of `{entry.name}` must be an array of {entry.datatype} values.", "inputs")
        spend(0 if entry.datatype == TEXT else 2 * len(contents) * dtype_of(entry.datatype).itemsize)
        for start in range(0, len(contents), _PIECE_VALUES):
            pieces.append(
                Tensor.of_values(entry.name, entry.datatype, (), contents[start : start + _PIECE_VALUES]).data
            )
    return b"".join(pieces)


def read_parameters(parameters: Any) -> dict[str, Any]:
    return {name: value for name, parameter in parameters.items() for _, value in parameter.ListFields()}


def write_response(request_id: str, response: InferenceResponse) -> dict[str, Any]:
    """The fields of a `ModelInferResponse`."""
    return {
        "id": request_id,
        "model_name": response.version.name,
        "model_version": str(response.version.number),
        "outputs": [{"name": name, "datatype": t.datatype, "shape": t.shape} for name, t in response.outputs.items()],
        "raw_output_contents": [tensor.data for tensor in response.outputs.values()],
    }
