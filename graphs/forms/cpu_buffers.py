"""The memory and threads that the CPU form's programs work in."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ovserve.graphs.kernels.isa import Isa
from ovserve.graphs.kernels.linear import BAND, MAX_BLOCK
from ovserve.graphs.kernels.memory import Arena, reserve, round_up
from ovserve.graphs.kernels.program import Count, Team

# Rows whose distance is a power of two would compete for the same few cache sets.
_ROW_GAP = 16


@dataclass(frozen=True)
class Rows:
    """The rows of a set of activations: the tokens, the picked ones, or the experts' slots."""

    most: int
    count: Count
    bands: Count

    def set(self, count: int) -> None:
        self.count.set(count)
        self.bands.set(math.ceil(count / BAND))


@dataclass
class Activation:
    buffer: np.ndarray  # its columns past `width` are always zero
    width: int
    rows: Rows
    quantised: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by weight bits and block
    scaled: dict[bytes, "Activation"] = field(default_factory=dict)  # by a matrix's input scales

    def changed(self) -> "Activation":
        """After an op in place, what was derived from it is stale."""
        self.quantised.clear()
        self.scaled.clear()
        return self

    @property
    def stride(self) -> int:
        return self.buffer.shape[1]

    @property
    def values(self) -> np.ndarray:
        """Those of the present step."""
        return self.buffer[: self.rows.count.get(), : self.width]


class Workspace:
    """Shared by all of a model's programs, which run one after another."""

    def __init__(self, isa: Isa, threads: int, kv_type: np.dtype, *, exact: bool) -> None:
        self.isa, self.kv_type, self.exact = isa, kv_type, exact
        self.team = Team(threads)
        self.weights = Arena()
        self._buffers: dict[tuple[object, int], np.ndarray] = {}
        self._in_use: Counter[object] = Counter()

    def buffer(self, shape: tuple[int, ...], dtype: type, kind: object = None) -> np.ndarray:
        """A buffer that is the caller's until `release`. Blocks share them, so they stay in the caches."""
        key = shape, dtype, kind
        self._in_use[key] += 1
        if (key, self._in_use[key]) not in self._buffers:
            self._buffers[key, self._in_use[key]] = reserve(shape, dtype)
        return self._buffers[key, self._in_use[key]]

    def activation(self, width: int, rows: Rows, role: str = "temporary") -> Activation:
        stride = round_up(width, MAX_BLOCK) + _ROW_GAP
        return Activation(self.buffer((rows.most, stride), np.float32, (role, width)), width, rows)

    def release(self) -> None:
        self._in_use.clear()
