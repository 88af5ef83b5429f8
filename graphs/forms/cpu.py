"""The form for x86 CPUs: a program of our kernels, with its buffers and caches."""

import numpy as np

from ovserve.graphs.batch import STATE_INDICES, Batch, Capacity
from ovserve.graphs.forms.cpu_attention import CpuAttention, KVCache
from ovserve.graphs.forms.cpu_buffers import Activation, Rows, Workspace
from ovserve.graphs.forms.cpu_experts import CpuExperts
from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights, ModelShape
from ovserve.graphs.kernels import delta_net, linear, rowwise
from ovserve.graphs.kernels.linear import Panels
from ovserve.graphs.kernels.memory import Cache, reserve
from ovserve.graphs.kernels.program import Argument, Program
from ovserve.graphs.specs import ActivationName, Attention, DeltaNet, Experts, Rope
from ovserve.graphs.weights import Matrix, Tensor


class CpuForm:
    def __init__(
        self, model: ModelShape, capacity: Capacity, workspace: Workspace, kv_caches: dict[int, KVCache] | None = None
    ) -> None:
        """Two programs of one layer share its `kv_caches`."""
        self._model, self._capacity, self._workspace = model, capacity, workspace
        self._isa, self._buffer, self._activation = workspace.isa, workspace.buffer, workspace.activation

        self.program = program = Program(workspace.team)
        self._tokens = Rows(capacity.step_tokens, program.count(), program.count())
        self._picked = Rows(capacity.step_tokens, program.count(), program.count())
        self._sequences = program.count()
        longest = 2 * (capacity.sequences + capacity.step_tokens) + 1
        self._indices = {name: reserve((longest,), np.int32) for name in (*STATE_INDICES, "picked")}
        # The layers that have one spec share its tables, which are filled once for each step.
        self._angles: dict[Rope, np.ndarray] = {}
        self._attentions: dict[Attention, CpuAttention] = {}
        self._experts: dict[Experts, CpuExperts] = {}

        self.kv_caches = {} if kv_caches is None else kv_caches  # by layer
        self.state_caches: dict[int, tuple[Cache, Cache]] = {}  # the convolution's and the recurrence's
        self.hidden = self._activation(model.hidden, self._tokens, "residual")
        self.embedded = self._activation(model.hidden, self._tokens, "embedded")

    def feed(self, batch: Batch, hidden: np.ndarray) -> None:
        """Set the program's inputs for one step."""
        tokens = len(batch.tokens)
        for history, state in self.state_caches.values():
            history.commit(batch.slots)
            state.commit(batch.slots)
        for rope, (cos, sin) in self._angles.items():
            cos[:tokens], sin[:tokens] = rope.angles(batch.positions)
        for name, target in self._indices.items():
            values = getattr(batch, name)
            target[: len(values)] = values
        self._tokens.set(tokens)
        self.hidden.values[:] = hidden
        self._picked.set(len(batch.picked))
        self._sequences.set(len(batch.past))
        for attention in self._attentions.values():
            attention.feed(batch)
        for experts in self._experts.values():
            experts.feed(tokens)

    def pick(self, hidden: Activation) -> Activation:
        out = self._activation(hidden.width, self._picked)
        picked = self._indices["picked"]
        self.program.add(rowwise.gather(), out.rows.count, 1, hidden.buffer, hidden.stride, picked, out.buffer)
        return out

    def linear(self, x: Activation, matrix: Matrix, residual: Activation | None) -> Activation:
        panels = linear.pack(matrix, self._isa, self._workspace.weights, exact=self._workspace.exact)
        if matrix.input_scales:
            x = self._with_input_scales(x, matrix.input_scales)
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
        return out.changed()

    def experts(
        self, x: Activation, logits: Activation, weights: ExpertWeights, spec: Experts, residual: Activation
    ) -> Activation:
        if spec not in self._experts:
            self._experts[spec] = CpuExperts(spec, self._capacity.step_tokens, self.program, self._workspace)
        self._experts[spec].add(x, logits, weights, residual)
        return residual.changed()

    def cleared(self, residual: Activation) -> Activation:
        self.program.add(rowwise.clear(), residual.rows.count, 1, residual.buffer, residual.stride)
        return residual.changed()

    def end_block(self) -> None:
        self._workspace.release()
        self.hidden.changed()  # its quantised forms were in buffers that are now free

    def add(self, x: Activation, other: Activation) -> Activation:
        self.program.add(rowwise.add(), x.rows.count, 1, x.buffer, x.stride, other.buffer, other.stride, x.width)
        return x.changed()

    def add_bias(self, x: Activation, bias: Tensor) -> Activation:
        self.program.add(rowwise.add(), x.rows.count, 1, x.buffer, x.stride, bias.values, 0, x.width)
        return x.changed()

    def scale(self, x: Activation, factors: Tensor | float) -> Activation:
        each = np.full(x.width, factors.values if isinstance(factors, Tensor) else factors, np.float32)
        self.program.add(rowwise.scale_columns(), x.rows.count, 1, x.buffer, x.stride, x.width, each, x.buffer)
        return x.changed()

    def rms_norm(self, x: Activation, gain: Tensor) -> Activation:
        out, size = self._activation(x.width, x.rows), len(gain.values)
        norm = rowwise.rms_norm(self._model.epsilon)
        self.program.add(norm, x.rows.count, 1, x.buffer, x.stride, x.width // size, size, gain.values, out.buffer)
        return out

    def rotate(self, x: Activation, spec: Attention) -> Activation:
        if (rope := spec.rope) not in self._angles:
            self._angles[rope] = reserve((2, self._capacity.step_tokens, rope.pairs), np.float32)
        heads = (x.buffer, x.stride, x.width // spec.head_size, spec.head_size)
        self.program.add(rowwise.rotate(), x.rows.count, 1, *heads, rope.pairs, *self._angles[rope])
        return x.changed()

    def gate(self, x: Activation, gates: Activation, activation: ActivationName) -> Activation:
        function = rowwise.gate(activation, gates.width == 1)
        self.program.add(function, x.rows.count, 1, x.buffer, x.stride, gates.buffer, gates.stride, x.width)
        return x.changed()

    def store_kv(self, keys: Activation, values: Activation, spec: Attention, layer: int) -> None:
        if spec not in self._attentions:
            self._attentions[spec] = CpuAttention(spec, self._capacity, self.program, self._workspace)
        if layer not in self.kv_caches:
            self.kv_caches[layer] = self._attentions[spec].new_cache()
        self._attentions[spec].store(keys, values, self.kv_caches[layer])

    def attention(
        self, queries: Activation, keys: Activation, values: Activation, spec: Attention, layer: int
    ) -> Activation:
        self.store_kv(keys, values, spec, layer)
        self._attentions[spec].attend(queries, self.kv_caches[layer])
        return queries.changed()

    def delta_net(
        self,
        qkv: Activation,
        z: Activation,
        a: Activation,
        b: Activation,
        weights: DeltaNetWeights,
        spec: DeltaNet,
        layer: int,
    ) -> Activation:
        slots, max_tokens = self._capacity.slots.count, self._capacity.step_tokens
        sizes, all_heads = (spec.key_size, spec.value_size), 2 * spec.key_heads + spec.value_heads
        history = Cache.reserve((slots, spec.taps - 1, spec.channels), np.float32)
        state = Cache.reserve((slots, *delta_net.state_shape(spec.value_heads, *sizes)), np.float32)
        self.state_caches[layer] = history, state
        mixed = (self._buffer((all_heads, max_tokens, delta_net.head_pitch(*sizes)), np.float32), max_tokens)
        indices = [self._indices[name] for name in STATE_INDICES]
        common: tuple[Argument, ...] = (*indices, spec.key_heads, spec.value_heads)

        taps = weights.convolution.values[:, 0].T.copy()
        convolve = delta_net.convolve(*sizes, spec.taps)
        self.program.add(convolve, self._sequences, all_heads, *common, qkv.buffer, qkv.stride, taps, history, *mixed)
        constants = (weights.decay_rate.values, weights.decay_bias.values, weights.gain.values)
        gates: tuple[Argument, ...] = (a.buffer, b.buffer, a.stride, *constants)
        self._workspace.team.widen(8 * max_tokens)  # a decay and a beta for each token
        recur = delta_net.recur(*sizes, self._model.epsilon)
        self.program.add(recur, self._sequences, spec.value_heads, *common, *mixed, *gates, state, z.buffer, z.stride)
        return z.changed()

    def _quantise(self, x: Activation, panels: Panels) -> np.ndarray:
        key = panels.bits, panels.block
        if key not in x.quantised:
            x.quantised[key] = out = self._buffer(linear.quantised_shape(x.rows.most, panels), np.int8)
            blocks = panels.depth // panels.block
            self.program.add(linear.quantise(self._isa.name, *key), x.rows.count, 1, x.buffer, x.stride, blocks, out)
        return x.quantised[key]

    def _with_input_scales(self, x: Activation, scales: Tensor) -> Activation:
        """Matrices of one input have the same scales, so they also share its quantised form."""
        if (key := scales.values.tobytes()) not in x.scaled:
            x.scaled[key], function = self._activation(x.width, x.rows), rowwise.scale_columns()
            factors, out = scales.values.copy(), x.scaled[key].buffer
            self.program.add(function, x.rows.count, 1, x.buffer, x.stride, x.width, factors, out)
        return x.scaled[key]
