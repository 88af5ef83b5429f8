"""KServe's calls, apart from how REST and gRPC carry them."""

import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from importlib import metadata
from itertools import islice
from typing import Any

from ovserve.backends.backend import Tensors
from ovserve.common.allowance import spend
from ovserve.common.json_text import MAX_VALUES
from ovserve.common.tensors import TEXT, Signature
from ovserve.errors import RequestError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.lease import Lease
from ovserve.hosting.request_budget import current_account
from ovserve.protocols.errors import describe
from ovserve.protocols.http import MAX_BODY_BYTES, Json, without_blocking
from ovserve.protocols.kserve import text
from ovserve.repository.layouts import Version

_REASONS = {"sleeping": "loads on demand", "unloaded": "unloaded"}
_MOST_AXES, _MOST_TEXT_ELEMENTS = 32, 10_000


@dataclass(frozen=True)
class InferenceRequest:
    reference: str
    inputs: Tensors
    parameters: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()  # all, if none is named


@dataclass(frozen=True)
class InferenceResponse:
    version: Version
    outputs: Tensors
    final: bool = True


def reference(name: str, version: str | None) -> str:
    if not name:
        raise RequestError("The model's name is missing.", "model")
    return f"{name}@{version}" if version else name


class KServe:
    def __init__(self, host: ModelHost) -> None:
        self.host = host

    def server_metadata(self) -> Json:
        extensions = ["binary_tensor_data", "generate", "model_configuration", "model_repository"]
        return {"name": "ovserve", "version": metadata.version("ovserve"), "extensions": extensions}

    async def model_ready(self, reference: str) -> bool:
        """A model that loads on demand counts as ready, since a request to it would be answered."""
        model, number = await self.host.find(reference)
        state = model.state(model.find(number))[0]
        return not self.host.draining and (state == "ready" or (state == "sleeping" and model.healthy))

    async def model_metadata(self, reference: str) -> Json:
        async with self.host.use(reference) as lease:
            signature, name = _signature(lease), lease.version.name
            numbers = {candidate.number for candidate in lease.model.selected} | {lease.version.number}
        inputs, outputs = (
            [{"name": port.name, "datatype": port.datatype, "shape": port.shape} for port in ports]
            for ports in (signature.inputs, signature.outputs)
        )
        versions = [lease.version.number] if "@" in reference else sorted(numbers)
        return {
            "name": name,
            "versions": list(map(str, versions)),
            "platform": "OpenVINO",
            "inputs": inputs,
            "outputs": outputs,
        }

    async def model_config(self, reference: str) -> Json:
        """The part of Triton's that its clients and perf_analyzer read."""
        async with self.host.use(reference) as lease:
            signature = _signature(lease)
        inputs, outputs = (
            [
                {"name": port.name, "data_type": f"TYPE_{port.datatype.replace('BYTES', 'STRING')}", "dims": port.shape}
                | ({"optional": True} if port.optional else {})
                for port in ports
            ]
            for ports in (signature.inputs, signature.outputs)
        )
        return {
            "name": lease.version.name,
            "platform": "OpenVINO",
            "max_batch_size": 0,
            "input": inputs,
            "output": outputs,
            "model_transaction_policy": {"decoupled": lease.instance.task == "generation"},
        }

    async def index(self, *, only_ready: bool) -> list[Json]:
        entries = []
        for model in await self.host.offered():
            for candidate in model.listed:
                state, error = model.state(candidate)
                entry = {"name": model.name, "version": str(candidate.number)}
                entry["state"] = state.upper() if state in ("ready", "loading") else "UNAVAILABLE"
                entry["reason"] = describe(error).message if error else _REASONS.get(state, "")
                entries += [entry] if state == "ready" or not only_ready else []
        return entries

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        if parameters:
            raise RequestError(f"`{next(iter(parameters))}` is not supported: a model is loaded as it is on disk.")
        await self.host.scan()
        await (await self.host.find(reference(name, None)))[0].load()

    async def unload(self, name: str) -> None:
        if "@" in name:
            raise RequestError("A model is unloaded with all its versions; leave the version out.", "model")
        await (await self.host.find(reference(name, None)))[0].unload()

    async def infer(self, inference: InferenceRequest) -> InferenceResponse:
        async with aclosing(self.responses(inference, may_stream=False)) as responses:
            (response,) = [response async for response in responses]
        return response

    async def responses(self, inference: InferenceRequest, *, may_stream: bool) -> AsyncGenerator[InferenceResponse]:
        """One, unless an LLM is asked to stream."""
        size = sum(len(tensor.data) for tensor in inference.inputs.values() if tensor.datatype == TEXT)
        await without_blocking(size, lambda: _check(inference.inputs))
        async with self.host.use(inference.reference) as lease:
            known = [port.name for port in _signature(lease).outputs]
            if unknown := [name for name in inference.outputs if name not in known]:
                raise RequestError(f"The model has no output `{unknown[0]}`; it has {', '.join(known)}.", "outputs")

            def respond(outputs: Tensors, *, final: bool = True) -> InferenceResponse:
                asked = {name: outputs[name] for name in inference.outputs or outputs}
                return InferenceResponse(lease.version, asked, final)

            if lease.instance.task != "generation":
                whole = respond(await lease.call(inference.inputs))
            else:
                request = await without_blocking(size, lambda: _read_text(inference))
                current_account().streams = request.stream and may_stream
                async with lease.generate(request.prepare) as run:
                    if request.stream and may_stream:
                        async for part in request.parts(run.deltas):
                            yield respond(text.to_tensors(part), final="num_output_tokens" in part)
                        return
                    whole = respond(text.to_tensors(request.whole(await run.completion())))
        yield whole


def _check(inputs: Tensors) -> None:
    for name, tensor in inputs.items():
        if len(tensor.shape) > _MOST_AXES:
            raise RequestError(f"`{name}` may have at most {_MOST_AXES} axes.", "inputs")
        if tensor.datatype == TEXT and next(islice(tensor.items(), MAX_VALUES, None), None) is not None:
            raise RequestError(f"`{name}` may have at most {MAX_VALUES:,} texts.", "inputs")
        tensor.check(name)


def _read_text(inference: InferenceRequest) -> text.TextRequest:
    tensors = inference.inputs.values()
    size = sum(len(tensor.data) for tensor in tensors)
    if size > MAX_BODY_BYTES or sum(math.prod(tensor.shape) for tensor in tensors) > _MOST_TEXT_ELEMENTS:
        limits = f"{MAX_BODY_BYTES >> 20} MiB and {_MOST_TEXT_ELEMENTS:,} elements"
        raise RequestError(f"The inputs of a language model may have {limits}.", "inputs")
    spend(size * 5)  # a text may be four times as wide as its UTF-8
    return text.from_tensors(inference.inputs, inference.parameters)


def _signature(lease: Lease) -> Signature:
    return lease.instance.worker.signature or text.SIGNATURE
