"""Runs a model on OpenVINO's paged ops, a compiled stage at a time."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Batch, Capacity
from ovserve.graphs.forms.paged import KV_CACHES, STATE_TABLES, PagedForm
from ovserve.graphs.kernels.memory import reserve
from ovserve.graphs.runtime import core, ov

_GPU_BLOCK_TOKENS = 16


class PagedRunner:
    def __init__(self, stored: StoredModel, capacity: Capacity, device: str, threads: int, *, exact: bool) -> None:
        self._model, self._capacity, self._device = stored.architecture, capacity, device
        self._on_gpu = device.startswith("GPU")
        self._block_tokens = _GPU_BLOCK_TOKENS if self._on_gpu else BLOCK_TOKENS
        # Left alone, the GPU plugin picks a 4-bit KV cache for 4-bit weights.
        self._properties: dict[str, Any] = {"KV_CACHE_PRECISION": "f32" if exact else "f16"}
        if exact:
            self._properties |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        if not self._on_gpu:
            self._properties["INFERENCE_NUM_THREADS"] = threads

        self._stages = []
        for decoder, layers in stored.layer_stages():
            form = PagedForm(self._model)
            self._stages.append(
                self._compile(form.finish("layers", output=decoder.layers(form, form.hidden(), layers)))
            )
        form = PagedForm(self._model)
        final, scores = stored.head_stage().head(form, form.hidden())
        self._head = self._compile(form.finish("head", final=final, scores=scores))

    def forward(self, batch: Batch, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = asdict(batch)
        lengths = batch.past + np.diff(batch.begins)
        inputs["blocks"], inputs["block_begins"] = split_blocks(batch, lengths, self._block_tokens)
        inputs["cos"], inputs["sin"] = self._model.attention.angles(batch.positions)
        inputs["longest"] = np.array(lengths.max(), np.int32)
        hidden = embeddings
        for stage in self._stages:
            (hidden,) = stage.run(inputs | {"hidden": hidden})
        if not len(batch.picked):
            return hidden[:0], np.empty((0, self._model.vocabulary), np.float32)
        final, scores = self._head.run({"hidden": hidden[batch.picked]})
        return final, scores

    def close(self) -> None:
        self._stages.clear()

    def _compile(self, model: ov.Model) -> "_Stage":
        try:
            compiled = core().compile_model(model, self._device, self._properties)
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise ModelError(f"OpenVINO can't compile the model for {self._device} ({reason}); use the CPU.") from error
        blocks = self._capacity.blocks * (BLOCK_TOKENS // self._block_tokens)
        counts = dict.fromkeys(KV_CACHES, blocks) | dict.fromkeys(STATE_TABLES, self._capacity.rows)
        caches = {
            port.any_name: self._cache(port, counts[kind])
            for port in compiled.inputs
            if (kind := port.any_name.partition(".")[0]) in counts
        }
        return _Stage(compiled, caches)

    def _cache(self, port: ov.ConstOutput, count: int) -> ov.Tensor:
        """A cache in the type and layout that the plugin chose. Its first entry is zero."""
        element, entry = port.element_type, [size.get_length() for size in list(port.partial_shape)[1:]]
        if not self._on_gpu:
            pages = reserve((count, *entry), f"u{element.size}")
            return ov.Tensor(pages, ov.Shape(pages.shape), element)
        cache = core().get_default_context(self._device).create_tensor(element, ov.Shape([count, *entry]), {})
        zeros = ov.Tensor(element, ov.Shape([1, *entry]))
        zeros.data[:] = 0
        begin, end = ov.Coordinate([ZERO_ROW] + [0] * len(entry)), ov.Coordinate([ZERO_ROW + 1, *entry])
        ov.RemoteTensor(cache, begin, end).copy_from(zeros)
        return cache


class _Stage:
    def __init__(self, compiled: ov.CompiledModel, caches: dict[str, ov.Tensor]) -> None:
        self._request = compiled.create_infer_request()
        self._fed = [port.any_name for port in compiled.inputs if port.any_name not in caches]
        self._caches = caches  # the request doesn't keep their memory alive
        for name, cache in caches.items():
            self._request.set_tensor(name, cache)

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name in self._fed:
            self._request.set_tensor(name, ov.Tensor(inputs[name]))
        # `infer` would read every input back, and a remote tensor has no host data.
        self._request.start_async()
        self._request.wait()
        return [tensor.data for tensor in self._request.output_tensors]


def split_blocks(batch: Batch, lengths: np.ndarray, block_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The batch's block tables for a device whose blocks are smaller than the scheduler's."""
    parts = BLOCK_TOKENS // block_tokens
    split = (batch.blocks[:, None] * parts + np.arange(parts, dtype=np.int32)).ravel()
    counts = -(-lengths // block_tokens)
    tables = [split[begin * parts :][:count] for begin, count in zip(batch.block_begins, counts, strict=False)]
    return np.concatenate(tables), np.cumsum([0, *counts], dtype=np.int32)
