"""Runs stages on OpenVINO's paged ops, each compiled alone."""

import numpy as np

from ovserve.engine.execution.paged_cache import Cache, Target, is_cache
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError, reason_for
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, STATE_INDICES, Batch, BlockTables, Capacity
from ovserve.graphs.forms.graph import angle_inputs
from ovserve.graphs.forms.paged import PagedForm, table_inputs
from ovserve.graphs.runtime import core, ov
from ovserve.graphs.stages import Stage


class CompileError(ModelError):
    def __init__(self, device: str, cause: RuntimeError) -> None:
        self.reason = reason_for(cause)
        super().__init__(f"OpenVINO can't compile the model for {device} ({self.reason}).")


class CompiledStage:
    def __init__(self, stored: StoredModel, stage: Stage, target: Target, form: PagedForm) -> None:
        self.stage, self.target = stage, target
        weights, self._borrowed = stored.weights(stage.name), form.borrowed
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
            self._requests = [_Request(stage, model, capacity) for stage in stages]
        except RuntimeError as error:
            raise CompileError(self._target.device, error) from error
        caches = [cache for request in self._requests for cache in request.caches.values()]
        self.caches = {(cache.part, cache.layer): cache.common() for cache in caches}

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = {name: getattr(batch, name) for name in (*STATE_INDICES, "picked")}
        arrays["hidden"] = hidden.reshape(len(hidden), *PagedForm.middle_axes, -1)
        for window, tables in batch.tables.items():
            lengths = tables.past + np.diff(batch.begins)
            blocks = split_blocks(tables, lengths, self._target.block_tokens)
            arrays |= zip(table_inputs(window), (tables.past, *blocks, np.array(lengths.max(), np.int32)), strict=True)
        for name, half in angle_inputs(self._model, batch.positions).items():
            arrays[name] = np.tile(half, 2)[:, None, None]
        inputs = {name: ov.Tensor(array) for name, array in arrays.items()}
        *inner, last = self._requests
        # Between stages the hidden state stays on the device, in two tensors that take turns.
        carriers = [self._target.tensor(ov.Type.f32, *arrays["hidden"].shape) for _ in inner[:2]]
        for index, request in enumerate(inner):
            request.run(inputs, carriers[index % 2])
            inputs["hidden"] = carriers[index % 2]
        if self._has_head and not len(batch.picked):
            return hidden[:0], np.empty((0, self._model.vocabulary), np.float32)
        return tuple(tensor.data.reshape(tensor.shape[0], -1) for tensor in last.run(inputs).output_tensors)


class _Request:
    def __init__(self, stage: CompiledStage, model: Architecture, capacity: Capacity) -> None:
        self._stage, self._request = stage, stage.model.create_infer_request()
        # They are kept here too, as the request doesn't keep their memory alive.
        self.caches = {
            port.any_name: Cache(stage.target, port, model, capacity) for port in stage.model.inputs if is_cache(port)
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


def split_blocks(tables: BlockTables, lengths: np.ndarray, block_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The batch's block tables for a device whose blocks are smaller than the scheduler's."""
    parts = BLOCK_TOKENS // block_tokens
    split = (tables.blocks[:, None] * parts + np.arange(parts, dtype=np.int32)).ravel()
    counts = -(-lengths // block_tokens)
    each = [split[begin * parts :][:count] for begin, count in zip(tables.begins, counts, strict=False)]
    return np.concatenate(each), np.cumsum([0, *counts], dtype=np.int32)
