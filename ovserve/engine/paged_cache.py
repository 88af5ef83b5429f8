"""The device that paged stages are compiled for, and their caches in its memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import ml_dtypes
import numpy as np

from ovserve.engine.tables import TOKEN_PARTS, Part, Table, common_shape
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity
from ovserve.graphs.forms.paged import KV_CACHES, STATE_TABLES
from ovserve.graphs.kernels.memory import reserve
from ovserve.graphs.runtime import EXACT_PROPERTIES, core, ov

_GPU_BLOCK_TOKENS = 16
_PARTS: dict[str, Part] = dict(zip((*KV_CACHES, *STATE_TABLES), get_args(Part), strict=True))


@dataclass(frozen=True)
class Target:
    device: str
    exact: bool
    threads: int | None = None
    cache: Path | None = None  # keeps compiled stages
    hw_matmul: bool = False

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
        elif self.hw_matmul:
            # With XMX the plugin gives a token's 8-bit activations one scale, which outliers ruin. It makes this
            # exception itself for a whole Qwen3.5, but can't tell that a stage of attention is part of one.
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 128
        optional = {"INFERENCE_NUM_THREADS": self.threads, "CACHE_DIR": self.cache and str(self.cache)}
        return properties | {name: value for name, value in optional.items() if value}

    def tensor(self, element: ov.Type, *shape: int) -> ov.Tensor:
        """Memory on the device. On the CPU it costs nothing until it is written."""
        if self.remote:
            return core().get_default_context(self.device).create_tensor(element, ov.Shape(shape), {})
        return ov.Tensor(reserve(shape, f"u{element.size}"), ov.Shape(shape), element)


def is_cache(port: ov.ConstOutput) -> bool:
    return port.any_name.partition(".")[0] in _PARTS


class Cache:
    """In the type and layout that the plugin chose. An entry is one of the scheduler's blocks or rows."""

    def __init__(self, target: Target, port: ov.ConstOutput, capacity: Capacity) -> None:
        kind, _, layer = port.any_name.partition(".")
        self.part, self.layer, self._remote, self._element = _PARTS[kind], int(layer), target.remote, port.element_type
        self.dtype = np.dtype(ml_dtypes.bfloat16 if self._element == ov.Type.bf16 else self._element.to_dtype())
        paged = self.part in TOKEN_PARTS
        count, pieces = (capacity.blocks, BLOCK_TOKENS // target.block_tokens) if paged else (capacity.rows, 1)
        self.shape = count, pieces, *(size.get_length() for size in list(port.partial_shape)[1:])
        if self._remote:
            self.tensor = target.tensor(self._element, count * pieces, *self.shape[2:])
            self[[ZERO_ROW]] = np.zeros((1, *self.shape[1:]), self.dtype)
        else:
            self.memory = reserve(self.shape, self.dtype)
            self.tensor = self._around(self.memory.reshape(-1, *self.shape[2:]))

    def table(self, model: Architecture) -> Table:
        return Table(self if self._remote else self.memory, self._in_common_order, common_shape(model, self.part))

    def entry(self, number: int) -> ov.RemoteTensor:
        _, pieces, *rest = self.shape
        begin, end = [number * pieces, *[0] * len(rest)], [(number + 1) * pieces, *rest]
        return ov.RemoteTensor(self.tensor, ov.Coordinate(begin), ov.Coordinate(end))

    def __getitem__(self, numbers: list[int]) -> np.ndarray:
        entries = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        for number, entry in zip(numbers, entries, strict=True):
            self.entry(number).copy_to(self._around(entry))
        return entries

    def __setitem__(self, numbers: list[int], entries: np.ndarray) -> None:
        for number, entry in zip(numbers, entries, strict=True):
            self.entry(number).copy_from(self._around(entry))

    def _around(self, array: np.ndarray) -> ov.Tensor:
        return ov.Tensor(array.view(f"u{array.itemsize}"), ov.Shape(array.shape), self._element)

    def _in_common_order(self, entries: np.ndarray) -> np.ndarray:
        if self.part == "convolution":  # the op keeps one input more than it needs
            return entries.swapaxes(2, 3)[:, :, 1:]
        if self.part == "recurrence":
            return entries.swapaxes(3, 4)
        return entries.transpose(0, 1, 4, 2, 3) if self.part == "keys" and self._remote else entries.swapaxes(2, 3)
