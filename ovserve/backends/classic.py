"""An IR or ONNX model that takes tensors and gives tensors."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from ovserve.backends.backend import Needs, TensorBackend, Tensors
from ovserve.backends.compiling import WholeModel
from ovserve.backends.reshaping import adapt_inputs, port_name, read_renames
from ovserve.common.config import ClassicConfig
from ovserve.common.manifest import Task
from ovserve.common.status import Status, StepClock
from ovserve.common.tensors import DATATYPES, TEXT, Port, Signature, Tensor
from ovserve.errors import EngineError, ModelError, RequestError, reason_for
from ovserve.graphs.runtime import ov
from ovserve.repository.layouts import model_files


class ClassicBackend(TensorBackend):
    task: Task = "tensors"

    def __init__(self, files: Path, settings: ClassicConfig) -> None:
        found = model_files(files)
        # An IR beside an ONNX file was made from it.
        found = [file for file in found if file.suffix == ".xml"] or found
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise ModelError(f"{files} holds several models ({names}); keep one, or finish copying it.")
        self._whole, self._settings = WholeModel(found[0], settings), settings
        # A tokenizer's state is only its settings. Any other would pass from one client to the next.
        if self._whole.model.get_sinks() and not self._whole.handles_text:
            raise ModelError(f"{found[0]} is stateful, which only an LLM with its config.json beside it may be.")
        self._renames = read_renames(found[0].parent)
        adapt_inputs(self._whole, self._renames, settings)

    def needs(self, ram: int) -> Needs:
        return self._whole.needs()

    def start(self) -> "ClassicEngine":
        return ClassicEngine(self._whole.compile(), self._renames, self._settings.parallel_calls)


class _ThreadRequest(threading.local):
    """Each thread has an infer request of its own, from its first call on."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._compiled = compiled

    @cached_property
    def request(self) -> ov.InferRequest:
        return self._compiled.create_infer_request()


class ClassicEngine:
    def __init__(self, compiled: ov.CompiledModel, renames: Mapping[str, str], parallel: int | None) -> None:
        self.signature = Signature(
            *(tuple(_port(p, renames) for p in side) for side in (compiled.inputs, compiled.outputs))
        )
        self._compiled, self._local, self._clock = compiled, _ThreadRequest(compiled), StepClock()
        self._pool = ThreadPoolExecutor(parallel or compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._calls: set[Future[Tensors]] = set()
        self._faulted = False
        # Zeros show that the device works. Where a size is free, there is no input that is sure to be valid.
        self._trial = None
        if all(port.datatype != TEXT and -1 not in port.shape for port in self.signature.inputs):
            self._trial = [np.zeros(port.shape, port.element_type.to_dtype()) for port in compiled.inputs]
            if not self._passes_trial():
                self._trial = None

    def call(self, inputs: Mapping[str, Tensor]) -> Future[Tensors]:
        self._calls.add(future := self._pool.submit(self._infer, inputs))
        future.add_done_callback(self._calls.discard)
        return future

    def status(self) -> Status:
        running = self._clock.steps
        return Status(self._clock.seconds, running, max(0, len(self._calls) - running), faulted=self._faulted)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _infer(self, inputs: Mapping[str, Tensor]) -> Tensors:
        request, given = self._local.request, [_to_openvino(inputs[port.name]) for port in self.signature.inputs]
        with self._clock.step():
            try:
                request.infer(given, share_inputs=True, share_outputs=True, decode_strings=False)
            except RuntimeError as error:
                if self._trial is None or self._passes_trial():
                    raise RequestError(f"The model can't run these inputs: {reason_for(error)}.", "inputs") from error
                self._faulted = True
                raise EngineError(f"The model failed: {reason_for(error)}.") from error
        outputs = zip(self.signature.outputs, request.output_tensors, strict=True)
        return {port.name: _from_openvino(tensor) for port, tensor in outputs}

    def _passes_trial(self) -> bool:
        try:
            self._compiled.create_infer_request().infer(self._trial)
        except RuntimeError:
            return False
        return True


def _port(port: ov.Output, renames: Mapping[str, str]) -> Port:
    name, element = port_name(port, renames), port.element_type
    is_plain = element != ov.Type.string and ov.Type(element.to_dtype()) == element
    if not (is_plain or element == ov.Type.string) or port.partial_shape.rank.is_dynamic:
        raise ModelError(
            f"`{name}` is {element.to_string()} {port.partial_shape}, which ovserve can't send or receive."
        )
    shape = tuple(size.get_length() if size.is_static else -1 for size in port.partial_shape)
    return Port(name, DATATYPES[element.to_dtype()] if is_plain else TEXT, shape)


def _to_openvino(tensor: Tensor) -> np.ndarray | ov.Tensor:
    if tensor.datatype != TEXT:
        return tensor.array()
    strings = ov.Tensor(ov.Type.string, list(tensor.shape))
    strings.bytes_data = list(tensor.items())
    return strings


def _from_openvino(tensor: ov.Tensor) -> Tensor:
    if tensor.element_type == ov.Type.string:
        return Tensor.of_texts(tensor.bytes_data.ravel().tolist(), list(tensor.shape))
    return Tensor.of(tensor.data)
