"""Tensors in KServe's gRPC messages."""

from typing import Any

from ovserve.errors import RequestError
from ovserve.protocols.kserve.service import Answer, Inference, reference
from ovserve.tensors import Tensor


def read_inference(request: Any) -> Inference:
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
            values = [value for _, contents in entry.contents.ListFields() for value in contents]
            inputs[entry.name] = Tensor.of_values(entry.name, entry.datatype, tuple(entry.shape), values)
    for output in request.outputs:
        if other := next(iter(output.parameters), None):
            raise RequestError(f"`{other}` is not supported for an output.", "outputs")
    name, outputs = reference(request.model_name, request.model_version), tuple(entry.name for entry in request.outputs)
    return Inference(name, inputs, read_parameters(request.parameters), outputs)


def read_parameters(parameters: Any) -> dict[str, Any]:
    return {name: value for name, parameter in parameters.items() for _, value in parameter.ListFields()}


def write_answer(request_id: str, answer: Answer) -> dict[str, Any]:
    """The fields of a `ModelInferResponse`."""
    return {
        "id": request_id,
        "model_name": answer.version.name,
        "model_version": str(answer.version.number),
        "outputs": [{"name": name, "datatype": t.datatype, "shape": t.shape} for name, t in answer.outputs.items()],
        "raw_output_contents": [tensor.data for tensor in answer.outputs.values()],
    }
