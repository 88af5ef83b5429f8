"""Reads and writes a device's caches in one common layout, so that state can move between devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ovserve.graphs.architecture import Architecture

# Keys and values have an entry for each token, and the other two one for each sequence.
Part = Literal["keys", "values", "convolution", "recurrence"]
Tables = dict[tuple[Part, int], "Table"]  # by layer
TOKEN_PARTS = ("keys", "values")


@dataclass(frozen=True)
class Table:
    storage: Any  # an array of blocks or rows, or something that is indexed like one
    view: Callable[[np.ndarray], np.ndarray]  # puts its axes in the common order; the last may be split or padded
    shape: tuple[int, ...]  # of an entry

    def read(self, numbers: list[int], count: int) -> np.ndarray:
        """The first `count` entries of these blocks or rows."""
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


def common_shape(model: Architecture, part: Part) -> tuple[int, ...]:
    """The convolution's entry is its last inputs, oldest first."""
    if part in TOKEN_PARTS:
        return model.attention.key_heads, model.attention.size
    shape = model.delta_net
    assert shape
    if part == "convolution":
        return shape.taps - 1, shape.channels
    return shape.value_heads, shape.key_size, shape.value_size
