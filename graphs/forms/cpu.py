"""The form for x86 CPUs: a program of our kernels, with its buffers and caches."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, Batch, Capacity
from ovserve.graphs.forms.form import DeltaNetWeights
from ovserve.graphs.kernels import attention, delta_net, linear, rowwise
from ovserve.graphs.kernels.isa import Isa
from ovserve.graphs.kernels.linear import Panels
from ovserve.graphs.kernels.memory import Arena, reserve, round_up
from ovserve.graphs.kernels.program import Argument, Count, Program, Team
from ovserve.graphs.weights import Matrix, Tensor

# Rows whose distance is a power of two would compete for the same few cache sets.
_ROW_GAP = 16
_INDEX_ARRAYS = ("begins", "past", "blocks", "rows", "row_begins", "intervals", "picked")


@dataclass(frozen=True)
class _Rows:
    """The rows of a set of activations: every token, or the picked ones."""

    most: int
    count: Count
    bands: Count

    def set(self, count: int) -> None:
        self.count.set(count)
        self.bands.set(math.ceil(count / linear.BAND))


@dataclass
class Activation:
    buffer: np.ndarray  # its columns past `width` are always zero
    width: int
    rows: _Rows
    quantised: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by weight bits and block

    @property
    def stride(self) -> int:
        return self.buffer.shape[1]

    def first(self, rows: int) -> np.ndarray:
        return self.buffer[:rows, : self.width]


class CpuForm:
    def __init__(self, architecture: Architecture, capacity: Capacity, isa: Isa, team: Team, *, exact: bool) -> None:
        self._model, self._capacity, self._isa, self._exact = architecture, capacity, isa, exact
        self._threads = team.threads
        self._kv_type = np.dtype(np.float32 if exact else np.float16)
        self._weights = Arena()
        self._buffers: dict[tuple[object, int], np.ndarray] = {}
        self._in_use: Counter[object] = Counter()

        self.program = program = Program(team)
        self._tokens = _Rows(capacity.step_tokens, program.count(), program.count())
        self._picked = _Rows(capacity.step_tokens, program.count(), program.count())
        self._sequences, self._tile_count, self._splits, self._shares = (program.count() for _ in range(4))

        longest = capacity.blocks * capacity.sequences + 2 * capacity.step_tokens + 1
        self._indices = {name: reserve((longest,), np.int32) for name in _INDEX_ARRAYS}
        self._tiles = reserve((capacity.step_tokens, attention.TILE_FIELDS), np.int32)
        self._cos, self._sin = reserve((2, capacity.step_tokens, len(architecture.attention.frequencies)), np.float32)
        self._group = architecture.attention.heads // architecture.attention.key_heads
        self.embeddings = self._activation(architecture.hidden, self._tokens, "residual")

    def feed(self, batch: Batch, embeddings: np.ndarray) -> None:
        """Set the program's inputs for one step."""
        tokens = len(batch.tokens)
        self.embeddings.first(tokens)[:] = embeddings
        self._cos[:tokens], self._sin[:tokens] = self._model.attention.angles(batch.positions)
        for name, target in self._indices.items():
            values = getattr(batch, name)
            target[: len(values)] = values
        tiles = attention.plan_tiles(batch, self._group)
        self._tiles[: len(tiles)] = tiles
        splits = math.ceil(self._threads / (len(tiles) * self._model.attention.key_heads))
        self._tokens.set(tokens)
        self._picked.set(len(batch.picked))
        self._sequences.set(len(batch.past))
        self._tile_count.set(len(tiles))
        self._splits.set(splits)
        self._shares.set(len(tiles) * splits)

    def pick(self, hidden: Activation) -> Activation:
        out = self._activation(hidden.width, self._picked)
        picked = self._indices["picked"]
        self.program.add(rowwise.gather(), out.rows.count, 1, hidden.buffer, hidden.stride, picked, out.buffer)
        return out

    def linear(self, x: Activation, matrix: Matrix, residual: Activation | None) -> Activation:
        panels = linear.pack(matrix, self._isa, self._weights, exact=self._exact)
        out = residual or self._activation(matrix.rows, x.rows)
        inputs: tuple[Argument, ...]
        if panels.scales is None:
            function = linear.float_linear(self._isa.name, panels.values.itemsize)
            inputs = (x.buffer, x.stride, panels.values, len(panels.values), panels.depth)
        else:
            function = linear.integer_linear(self._isa.name, panels.bits, panels.block)
            quantised = self._quantise(x, panels)
            inputs = (quantised, panels.values, panels.scales, len(panels.values), panels.depth, matrix.groups)
        outputs = (out.buffer, out.stride, residual is not None)
        self.program.add(function, x.rows.bands, len(panels.values), x.rows.count, *inputs, *outputs)
        if residual:
            self._in_use.clear()
        return out

    def add_bias(self, x: Activation, bias: Tensor) -> Activation:
        self.program.add(rowwise.add_bias(), x.rows.count, 1, x.buffer, x.stride, x.width, bias.values)
        return x

    def rms_norm(self, x: Activation, gain: Tensor) -> Activation:
        out, size = self._activation(x.width, x.rows), len(gain.values)
        norm = rowwise.rms_norm(self._model.epsilon)
        self.program.add(norm, x.rows.count, 1, x.buffer, x.stride, x.width // size, size, gain.values, out.buffer)
        return out

    def rotate(self, x: Activation) -> Activation:
        size, pairs = self._model.attention.size, self._cos.shape[1]
        heads = (x.buffer, x.stride, x.width // size, size)
        self.program.add(rowwise.rotate(), x.rows.count, 1, *heads, pairs, self._cos, self._sin)
        return x

    def gate(self, x: Activation, gates: Activation, *, silu: bool) -> Activation:
        self.program.add(rowwise.gate(silu), x.rows.count, 1, x.buffer, gates.buffer, x.stride, x.width)
        return x

    def attention(self, queries: Activation, keys: Activation, values: Activation, layer: int) -> Activation:
        heads, size, group = self._model.attention.key_heads, self._model.attention.size, self._group
        blocks, float_size = self._capacity.blocks, self._kv_type.itemsize
        caches = (
            reserve((blocks, heads, size, BLOCK_TOKENS), self._kv_type),
            reserve((blocks, heads, BLOCK_TOKENS, attention.padded_size(size)), self._kv_type),
        )
        jobs = self._capacity.step_tokens * heads + self._threads
        partials = self._buffer((jobs, *attention.partial_shape(group, size)), np.float32)
        paging, rows = (self._tiles, self._indices["blocks"], heads), (queries.buffer, queries.stride)

        store = attention.store(size, float_size)
        self.program.add(store, self._tile_count, heads, *paging, keys.buffer, values.buffer, keys.stride, *caches)
        attend = attention.attend(self._isa.name, size, group, float_size)
        self.program.add(attend, self._shares, heads, *paging, self._splits, *rows, *caches, partials)
        merge = attention.merge(size, group)
        self.program.add(merge, self._tile_count, heads, self._tiles, heads, self._splits, partials, *rows)
        return queries

    def delta_net(
        self, qkv: Activation, z: Activation, rates: Activation, weights: DeltaNetWeights, layer: int
    ) -> Activation:
        shape, rows, max_tokens = self._model.delta_net, self._capacity.rows, self._capacity.step_tokens
        assert shape is not None
        sizes, all_heads = (shape.key_size, shape.value_size), 2 * shape.key_heads + shape.value_heads
        history = reserve((rows, shape.taps - 1, shape.channels), np.float32)
        state = reserve((rows, *delta_net.state_shape(shape.value_heads, *sizes)), np.float32)
        mixed = (self._buffer((all_heads, max_tokens, delta_net.slot_size(*sizes)), np.float32), max_tokens)
        indices = [self._indices[name] for name in ("begins", "past", "rows", "row_begins", "intervals")]
        common: tuple[Argument, ...] = (*indices, shape.key_heads, shape.value_heads)

        taps = weights.convolution.values[:, 0].T.copy()
        convolve = delta_net.convolve(*sizes, shape.taps)
        self.program.add(convolve, self._sequences, all_heads, *common, qkv.buffer, qkv.stride, taps, history, *mixed)
        gates = (rates.buffer, rates.stride, weights.decay_rate.values, weights.decay_bias.values, weights.gain.values)
        recur = delta_net.recur(*sizes, self._model.epsilon)
        self.program.add(recur, self._sequences, shape.value_heads, *common, *mixed, *gates, state, z.buffer, z.stride)
        return z

    def _quantise(self, x: Activation, panels: Panels) -> np.ndarray:
        key = panels.bits, panels.block
        if key not in x.quantised:
            x.quantised[key] = out = self._buffer(linear.quantised_shape(x.rows.most, panels), np.int8)
            blocks = panels.depth // panels.block
            self.program.add(linear.quantise(self._isa.name, *key), x.rows.count, 1, x.buffer, x.stride, blocks, out)
        return x.quantised[key]

    def _activation(self, width: int, rows: _Rows, role: str = "temporary") -> Activation:
        stride = round_up(width, linear.MAX_BLOCK) + _ROW_GAP
        return Activation(self._buffer((rows.most, stride), np.float32, (role, width)), width, rows)

    def _buffer(self, shape: tuple[int, ...], dtype: type, kind: object = None) -> np.ndarray:
        """A buffer that is free until the block ends. Blocks share them, so they stay in the caches."""
        key = shape, dtype, kind
        self._in_use[key] += 1
        if (key, self._in_use[key]) not in self._buffers:
            self._buffers[key, self._in_use[key]] = reserve(shape, dtype)
        return self._buffers[key, self._in_use[key]]
