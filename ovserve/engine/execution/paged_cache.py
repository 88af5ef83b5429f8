"""The device that paged stages are compiled for, and their caches in its memory."""

from dataclasses import dataclass
from typing import Any, get_args

import ml_dtypes
import numpy as np

from ovserve.engine.execution.cache_tensors import CacheTensor, Part
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_SLOT, Capacity
from ovserve.graphs.forms.paged import KV_CACHES, STATE_TABLES
from ovserve.graphs.kernels.memory import reserve
from ovserve.graphs.runtime import core, ov
from ovserve.graphs.specs import Attention

_PARTS: dict[str, Part] = dict(zip((*KV_CACHES, *STATE_TABLES), get_args(Part), strict=True))


@dataclass(frozen=True)
class Target:
    """What a device tells OpenVINO's paged ops."""

    device: str  # OpenVINO's name for it
    properties: dict[str, Any]
    block_tokens: int = BLOCK_TOKENS
    remote: bool = False  # its memory can't be read from the host

    def tensor(self, element: ov.Type, *shape: int) -> ov.Tensor:
        """Memory on the device. On the CPU it costs nothing until it is written."""
        if self.remote:
            return core().get_default_context(self.device).create_tensor(element, ov.Shape(shape), {})
        return ov.Tensor(reserve(shape, f"u{element.size}"), ov.Shape(shape), element)


def is_cache(port: ov.ConstOutput) -> bool:
    return port.any_name.partition(".")[0] in _PARTS


class _RemoteCacheTensor(CacheTensor):
    def copy(self, source: int, target: int) -> None:
        self.storage.entry(target).copy_from(self.storage.entry(source))

    def release(self, numbers: list[int]) -> None:
        """A device's memory is allocated whole."""


class Cache:
    """In the type and layout that the plugin chose. An entry is one of the scheduler's blocks or slots."""

    def __init__(self, target: Target, port: ov.ConstOutput, model: Architecture, capacity: Capacity) -> None:
        kind, _, layer = port.any_name.partition(".")
        self.part, self.layer, self._remote, self._element = _PARTS[kind], int(layer), target.remote, port.element_type
        self.dtype = np.dtype(ml_dtypes.bfloat16 if self._element == ov.Type.bf16 else self._element.to_dtype())
        self._spec = spec = model.layer(self.layer).mixer
        if isinstance(spec, Attention):
            count, pieces = capacity.blocks[spec.window].count, BLOCK_TOKENS // target.block_tokens
        else:
            count, pieces = capacity.slots.count, 1
        self.shape = count, pieces, *(size.get_length() for size in list(port.partial_shape)[1:])
        if self._remote:
            self.tensor = target.tensor(self._element, count * pieces, *self.shape[2:])
            self[[ZERO_SLOT]] = np.zeros((1, *self.shape[1:]), self.dtype)
        else:
            self.memory = reserve(self.shape, self.dtype)
            self.tensor = self._around(self.memory.reshape(-1, *self.shape[2:]))

    def common(self) -> CacheTensor:
        kind, storage = (_RemoteCacheTensor, self) if self._remote else (CacheTensor, self.memory)
        return kind(self.part, self._spec, storage, self._in_common_order)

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
