"""The form for x86 CPUs: a program of our kernels, with its buffers and caches."""

import math

import numpy as np

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, Batch, Capacity
from ovserve.graphs.forms.cpu_buffers import Activation, Rows, Workspace
from ovserve.graphs.forms.cpu_experts import CpuExperts
from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights
from ovserve.graphs.kernels import attention, delta_net, linear, rowwise
from ovserve.graphs.kernels.linear import Panels
from ovserve.graphs.kernels.memory import Cache, reserve
from ovserve.graphs.kernels.program import Argument, Program
from ovserve.graphs.weights import Matrix, Tensor

_INDEX_ARRAYS = ("begins", "past", "rows", "row_begins", "intervals", "picked")
KeyCaches = dict[int, tuple[Cache, Cache]]  # keys and values, by layer


class CpuForm:
    def __init__(
        self, architecture: Architecture, capacity: Capacity, workspace: Workspace, key_caches: KeyCaches | None = None
    ) -> None:
        """Two programs of one layer share its `key_caches`."""
        self._model, self._capacity, self._workspace = architecture, capacity, workspace
        self._isa, self._threads = workspace.isa, workspace.team.threads
        self._buffer, self._activation = workspace.buffer, workspace.activation
        self._kv_type = np.dtype(np.float32 if workspace.exact else np.float16)

        self.program = program = Program(workspace.team)
        self._tokens = Rows(capacity.step_tokens, program.count(), program.count())
        self._picked = Rows(capacity.step_tokens, program.count(), program.count())
        self._sequences, self._tile_count, self._splits, self._shares = (program.count() for _ in range(4))
        shape = architecture.experts
        self._experts = shape and CpuExperts(shape, capacity.step_tokens, program, workspace)

        longest = 2 * (capacity.sequences + capacity.step_tokens) + 1
        self._indices = {name: reserve((longest,), np.int32) for name in _INDEX_ARRAYS}
        self._indices["blocks"] = reserve((capacity.blocks * capacity.sequences + longest,), np.int32)
        self._tiles = reserve((capacity.step_tokens, attention.TILE_FIELDS), np.int32)
        self._cos, self._sin = reserve((2, capacity.step_tokens, len(architecture.attention.frequencies)), np.float32)
        self._group = architecture.attention.heads // architecture.attention.key_heads
        self.key_caches: KeyCaches = {} if key_caches is None else key_caches
        self.state_caches: dict[int, tuple[Cache, Cache]] = {}  # the convolution's and the recurrence's
        self.hidden = self._activation(architecture.hidden, self._tokens, "residual")
        self.embedded = self._activation(architecture.hidden, self._tokens, "embedded")  # the MTP head's other input

    @property
    def block_caches(self) -> list[np.ndarray]:
        return [cache for pair in self.key_caches.values() for cache in pair]

    @property
    def row_caches(self) -> list[np.ndarray]:
        return [cache for pair in self.state_caches.values() for cache in pair]

    def feed(self, batch: Batch, hidden: np.ndarray) -> None:
        """Set the program's inputs for one step."""
        tokens = len(batch.tokens)
        for caches, entries in ((self.key_caches, batch.blocks), (self.state_caches, batch.rows)):
            for first, second in caches.values():
                first.commit(entries)
                second.commit(entries)
        self._cos[:tokens], self._sin[:tokens] = self._model.attention.angles(batch.positions)
        for name, target in self._indices.items():
            values = getattr(batch, name)
            target[: len(values)] = values
        tiles = attention.plan_tiles(batch, self._group)
        self._tiles[: len(tiles)] = tiles
        splits = math.ceil(self._threads / (len(tiles) * self._model.attention.key_heads))
        self._tokens.set(tokens)
        self.hidden.values[:] = hidden
        self._picked.set(len(batch.picked))
        self._sequences.set(len(batch.past))
        self._tile_count.set(len(tiles))
        self._splits.set(splits)
        self._shares.set(len(tiles) * splits)
        if self._experts:
            self._experts.feed(tokens)

    def pick(self, hidden: Activation) -> Activation:
        out = self._activation(hidden.width, self._picked)
        picked = self._indices["picked"]
        self.program.add(rowwise.gather(), out.rows.count, 1, hidden.buffer, hidden.stride, picked, out.buffer)
        return out

    def linear(self, x: Activation, matrix: Matrix, residual: Activation | None) -> Activation:
        panels = linear.pack(matrix, self._isa, self._workspace.weights, exact=self._workspace.exact)
        if matrix.input_scales:
            x = self._scale(x, matrix.input_scales)
        out = residual or self._activation(matrix.rows, x.rows)
        inputs: tuple[Argument, ...]
        if panels.scales is None:
            function = linear.float_linear(self._isa.name, panels.values.itemsize)
            inputs = (x.buffer, x.stride, panels.values, len(panels.values), panels.depth)
        else:
            function = linear.integer_linear(self._isa.name, panels.bits, panels.block, matrix.zeros is not None)
            quantised = self._quantise(x, panels)
            inputs = (quantised, panels.values, panels.scales, len(panels.values), panels.depth, matrix.groups)
        outputs = (out.buffer, out.stride, residual is not None)
        self.program.add(function, x.rows.bands, len(panels.values), x.rows.count, *inputs, *outputs)
        return out

    def experts(self, x: Activation, logits: Activation, weights: ExpertWeights, residual: Activation) -> Activation:
        assert self._experts
        self._experts.add(x, logits, weights, residual)
        return residual

    def cleared(self, residual: Activation) -> Activation:
        self.program.add(rowwise.clear(), residual.rows.count, 1, residual.buffer, residual.stride)
        return residual

    def end_block(self) -> None:
        self._workspace.release()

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
        function = rowwise.gate(silu, gates.width == 1)
        self.program.add(function, x.rows.count, 1, x.buffer, x.stride, gates.buffer, gates.stride, x.width)
        return x

    def remember(self, keys: Activation, values: Activation, layer: int) -> None:
        heads, size, blocks = self._model.attention.key_heads, self._model.attention.size, self._capacity.blocks
        if layer not in self.key_caches:
            self.key_caches[layer] = (
                Cache.reserve((blocks, heads, size, BLOCK_TOKENS), self._kv_type),
                Cache.reserve((blocks, heads, BLOCK_TOKENS, attention.padded_size(size)), self._kv_type),
            )
        store, paging = attention.store(size, self._kv_type.itemsize), (self._tiles, self._indices["blocks"], heads)
        new = keys.buffer, values.buffer, keys.stride
        self.program.add(store, self._tile_count, heads, *paging, *new, *self.key_caches[layer])

    def attention(self, queries: Activation, keys: Activation, values: Activation, layer: int) -> Activation:
        self.remember(keys, values, layer)
        heads, size, group = self._model.attention.key_heads, self._model.attention.size, self._group
        caches, float_size = self.key_caches[layer], self._kv_type.itemsize
        jobs = self._capacity.step_tokens * heads + self._threads
        partials = self._buffer((jobs, *attention.partial_shape(group, size)), np.float32)
        paging, rows = (self._tiles, self._indices["blocks"], heads), (queries.buffer, queries.stride)

        attend = attention.attend(self._isa.name, size, group, float_size)
        self.program.add(attend, self._shares, heads, *paging, self._splits, *rows, *caches, partials)
        merge = attention.merge(size, group)
        self.program.add(merge, self._tile_count, heads, self._tiles, heads, self._splits, partials, *rows)
        return queries

    def delta_net(
        self, qkv: Activation, z: Activation, a: Activation, b: Activation, weights: DeltaNetWeights, layer: int
    ) -> Activation:
        shape, rows, max_tokens = self._model.delta_net, self._capacity.rows, self._capacity.step_tokens
        assert shape is not None
        sizes, all_heads = (shape.key_size, shape.value_size), 2 * shape.key_heads + shape.value_heads
        history = Cache.reserve((rows, shape.taps - 1, shape.channels), np.float32)
        state = Cache.reserve((rows, *delta_net.state_shape(shape.value_heads, *sizes)), np.float32)
        self.state_caches[layer] = history, state
        mixed = (self._buffer((all_heads, max_tokens, delta_net.slot_size(*sizes)), np.float32), max_tokens)
        indices = [self._indices[name] for name in ("begins", "past", "rows", "row_begins", "intervals")]
        common: tuple[Argument, ...] = (*indices, shape.key_heads, shape.value_heads)

        taps = weights.convolution.values[:, 0].T.copy()
        convolve = delta_net.convolve(*sizes, shape.taps)
        self.program.add(convolve, self._sequences, all_heads, *common, qkv.buffer, qkv.stride, taps, history, *mixed)
        constants = (weights.decay_rate.values, weights.decay_bias.values, weights.gain.values)
        gates: tuple[Argument, ...] = (a.buffer, b.buffer, a.stride, *constants)
        self._workspace.team.widen(8 * max_tokens)  # a decay and a beta for each token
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

    def _scale(self, x: Activation, scales: Tensor) -> Activation:
        """Matrices of one input have the same scales, so they also share its quantised form."""
        if (key := scales.values.tobytes()) not in x.scaled:
            x.scaled[key], function = self._activation(x.width, x.rows), rowwise.scale_columns()
            factors, out = scales.values.copy(), x.scaled[key].buffer
            self.program.add(function, x.rows.count, 1, x.buffer, x.stride, x.width, factors, out)
        return x.scaled[key]
