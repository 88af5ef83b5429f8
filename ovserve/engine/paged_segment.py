"""Runs stages on OpenVINO's paged ops, each compiled alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovserve.engine.runner import rearrange_arrays
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Batch, Capacity
from ovserve.graphs.errors import reason_for
from ovserve.graphs.forms.paged import KV_CACHES, STATE_TABLES, PagedForm
from ovserve.graphs.kernels.memory import reserve
from ovserve.graphs.runtime import EXACT_PROPERTIES, core, ov
from ovserve.graphs.stages import Stage

_GPU_BLOCK_TOKENS = 16


class CompileError(ModelError):
    def __init__(self, device: str, cause: RuntimeError) -> None:
        self.reason = reason_for(cause)
        super().__init__(f"OpenVINO can't compile the model for {device} ({self.reason}).")


@dataclass(frozen=True)
class Target:
    device: str
    exact: bool
    threads: int | None = None
    cache: Path | None = None  # keeps compiled stages

    @property
    def remote(self) -> bool:
        return self.device.startswith("GPU")

    @property
    def block_tokens(self) -> int:
        return _GPU_BLOCK_TOKENS if self.remote else BLOCK_TOKENS

    @property
    def properties(self) -> dict[str, Any]:
        # Left alone, the GPU plugin picks a 4-bit KV cache for 4-bit weights.
        properties: dict[str, Any] = {"KV_CACHE_PRECISION": "f32" if self.exact else "f16"}
        if self.exact:
            properties |= EXACT_PROPERTIES
        optional = {"INFERENCE_NUM_THREADS": self.threads, "CACHE_DIR": self.cache and str(self.cache)}
        return properties | {name: value for name, value in optional.items() if value}

    def tensor(self, element: ov.Type, *shape: int) -> ov.Tensor:
        """Memory on the device. On the CPU it costs nothing until it is written."""
        if self.remote:
            return core().get_default_context(self.device).create_tensor(element, ov.Shape(shape), {})
        return ov.Tensor(reserve(shape, f"u{element.size}"), ov.Shape(shape), element)


class CompiledStage:
    def __init__(self, stored: StoredModel, stage: Stage, target: Target, *, gather_experts: bool = False) -> None:
        self.stage, self.target = stage, target
        weights, form = stored.weights(stage.name), PagedForm(stored.architecture, gather_experts=gather_experts)
        self._borrowed = form.borrowed
        hidden = form.hidden() if stage.layers else form.pick(form.hidden())
        graph = form.finish(stage.name, **stage.build(stored.architecture, weights, form, hidden))
        try:
            self.model = core().compile_model(graph, target.device, target.properties)
        except RuntimeError as error:
            raise CompileError(target.device, error) from error
        weights.release()


class PagedSegment:
    def __init__(self, model: Architecture, stages: list[CompiledStage], capacity: Capacity) -> None:
        self._model, self._target, self._has_head = model, stages[0].target, not stages[-1].stage.layers
        try:
            self._requests = [_Request(stage, capacity) for stage in stages]
        except RuntimeError as error:
            raise CompileError(self._target.device, error) from error

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        lengths = batch.past + np.diff(batch.begins)
        arrays = vars(batch) | {"hidden": hidden, "longest": np.array(lengths.max(), np.int32)}
        arrays["blocks"], arrays["block_begins"] = split_blocks(batch, lengths, self._target.block_tokens)
        arrays["cos"], arrays["sin"] = self._model.attention.angles(batch.positions)
        inputs = {name: ov.Tensor(array) for name, array in arrays.items()}
        *inner, last = self._requests
        # Between stages the hidden state stays on the device, in two tensors that take turns.
        carriers = [self._target.tensor(ov.Type.f32, *hidden.shape) for _ in inner[:2]]
        for index, request in enumerate(inner):
            request.run(inputs, carriers[index % 2])
            inputs["hidden"] = carriers[index % 2]
        if self._has_head and not len(batch.picked):
            return hidden[:0], np.empty((0, self._model.vocabulary), np.float32)
        return tuple(tensor.data for tensor in last.run(inputs).output_tensors)

    def rearrange(self, copies: list[tuple[int, int]], blocks: list[int], rows: list[int]) -> None:
        keys_and_values, states = (
            [cache for request in self._requests for name, cache in request.caches.items() if name.startswith(kinds)]
            for kinds in (tuple(KV_CACHES), tuple(STATE_TABLES))
        )
        if not self._target.remote:
            return rearrange_arrays(
                [c.memory for c in keys_and_values], [c.memory for c in states], copies, blocks, rows
            )
        parts = BLOCK_TOKENS // self._target.block_tokens
        for cache in keys_and_values:
            for source, target in copies:
                cache.entries(target * parts, parts).copy_from(cache.entries(source * parts, parts))
        return None


class _Request:
    def __init__(self, stage: CompiledStage, capacity: Capacity) -> None:
        self._stage, self._request = stage, stage.model.create_infer_request()
        blocks = capacity.blocks * (BLOCK_TOKENS // stage.target.block_tokens)
        counts = dict.fromkeys(KV_CACHES, blocks) | dict.fromkeys(STATE_TABLES, capacity.rows)
        # They are kept here too, as the request doesn't keep their memory alive.
        self.caches = {
            port.any_name: _Cache(stage.target, port, counts[kind])
            for port in stage.model.inputs
            if (kind := port.any_name.partition(".")[0]) in counts
        }
        for name, cache in self.caches.items():
            self._request.set_tensor(name, cache.tensor)
        self._fed = [port.any_name for port in stage.model.inputs if port.any_name not in self.caches]

    def run(self, inputs: dict[str, ov.Tensor], output: ov.Tensor | None = None) -> ov.InferRequest:
        for name in self._fed:
            self._request.set_tensor(name, inputs[name])
        if output is not None:
            self._request.set_tensor("next_hidden", output)
        # `infer` would read every tensor back, and a remote one has no host data.
        self._request.start_async()
        self._request.wait()
        return self._request


class _Cache:
    """In the type and layout that the plugin chose. Its first entry is zero."""

    def __init__(self, target: Target, port: ov.ConstOutput, count: int) -> None:
        element, self._entry = port.element_type, [size.get_length() for size in list(port.partial_shape)[1:]]
        if target.remote:
            self.tensor, zeros = (
                target.tensor(element, count, *self._entry),
                ov.Tensor(element, ov.Shape([1, *self._entry])),
            )
            zeros.data[:] = 0
            self.entries(ZERO_ROW, 1).copy_from(zeros)
        else:
            self.memory = reserve((count, *self._entry), f"u{element.size}")
            self.tensor = ov.Tensor(self.memory, ov.Shape(self.memory.shape), element)

    def entries(self, first: int, count: int) -> ov.RemoteTensor:
        begin, end = ov.Coordinate([first] + [0] * len(self._entry)), ov.Coordinate([first + count, *self._entry])
        return ov.RemoteTensor(self.tensor, begin, end)


def split_blocks(batch: Batch, lengths: np.ndarray, block_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The batch's block tables for a device whose blocks are smaller than the scheduler's."""
    parts = BLOCK_TOKENS // block_tokens
    split = (batch.blocks[:, None] * parts + np.arange(parts, dtype=np.int32)).ravel()
    counts = -(-lengths // block_tokens)
    tables = [split[begin * parts :][:count] for begin, count in zip(batch.block_begins, counts, strict=False)]
    return np.concatenate(tables), np.cumsum([0, *counts], dtype=np.int32)
