"""A device's caches. They are read and written in one common layout, so that state can move between devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ovserve.engine.cache.manager import CacheOps
from ovserve.graphs.kernels.memory import release
from ovserve.graphs.specs import Attention, DeltaNet

# Keys and values have an entry for each token, and the other two one for each sequence.
Part = Literal["keys", "values", "convolution", "recurrence"]
CacheTensors = dict[tuple[Part, int], "CacheTensor"]  # by layer


@dataclass(frozen=True)
class CacheTensor:
    """One part of one layer's cache, in host memory."""

    part: Part
    spec: Attention | DeltaNet
    storage: Any  # an array of blocks or slots, or something that is indexed like one
    view: Callable[[np.ndarray], np.ndarray]  # puts its axes in the common order; the last may be split or padded

    @cached_property
    def window(self) -> int | None:
        """Which pool its blocks are from. State has slots instead."""
        return self.spec.window if isinstance(self.spec, Attention) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of an entry. The convolution's is its last inputs, oldest first."""
        if isinstance(spec := self.spec, Attention):
            return spec.kv_heads, spec.head_size
        if self.part == "convolution":
            return spec.taps - 1, spec.channels
        return spec.value_heads, spec.key_size, spec.value_size

    def copy(self, source: int, target: int) -> None:
        self.storage[target] = self.storage[source]

    def release(self, numbers: list[int]) -> None:
        release(self.storage, numbers)

    def read(self, numbers: list[int], count: int) -> np.ndarray:
        """The first `count` entries of these blocks or slots."""
        entries = self.view(self.storage[numbers]).reshape(-1, *self._padded_shape)
        return np.ascontiguousarray(entries[:count, ..., : self.shape[-1]])

    def write(self, numbers: list[int], entries: np.ndarray) -> None:
        staged = np.zeros((len(numbers), *self.storage.shape[1:]), self.storage.dtype)
        target = self.view(staged)
        padded = np.zeros(target.size, entries.dtype).reshape(-1, *self._padded_shape)
        padded[: len(entries), ..., : self.shape[-1]] = entries
        target[...] = padded.reshape(target.shape)
        self.storage[numbers] = staged

    @property
    def _padded_shape(self) -> tuple[int, ...]:
        axes, width = list(self.view(np.empty((0, *self.storage.shape[1:]))).shape), 1
        while width < self.shape[-1]:
            width *= axes.pop()
        return *self.shape[:-1], width


def apply(ops: CacheOps, tensors: CacheTensors) -> None:
    for tensor in tensors.values() if ops else ():
        if tensor.window is None:
            tensor.release(ops.released_slots)
            continue
        for source, target in ops.copies.get(tensor.window, ()):
            tensor.copy(source, target)
        tensor.release(ops.released_blocks.get(tensor.window, []))
