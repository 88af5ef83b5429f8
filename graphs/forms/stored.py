"""The form on disk: public ops only, one sequence at a time, with its state as inputs and outputs.

Plain OpenVINO runs it, so an upgrade can't strand a stored model. Each state is an input `NAME.LAYER`
and an output `next_NAME.LAYER`.
"""

import numpy as np

from ovserve.graphs.forms.graph import L2_EPSILON, GraphForm, f32, ints, reshape, width
from ovserve.graphs.runtime import ops, ov
from ovserve.graphs.specs import Attention, DeltaNet
from ovserve.graphs.weights import Matrix, Tensor


def _length(x: ov.Output, axis: int) -> ov.Node:
    return ops.gather(ops.shape_of(x), np.int64(axis), np.int64(0))


def _last(x: ov.Output | ov.Node, count: int) -> ov.Output:
    return ops.slice(x, ints(-count), ints(np.iinfo(np.int64).max), ints(1), ints(0)).output(0)


class StoredForm(GraphForm):
    def constant(self, tensor: Tensor) -> ov.Output:
        """An input stands in for it, so that no weight need be in memory. The file's writer makes it a constant."""
        return self.input(tensor.name, tensor.shape, getattr(ov.Type, tensor.element))

    def lookup(self, table: Matrix) -> ov.Output:
        tokens = self.input("tokens", [-1], ov.Type.i32)
        return ops.gather(self._decompressed(table, table.rows), tokens, np.int64(0)).output(0)

    def attention(
        self, queries: ov.Output, keys: ov.Output, values: ov.Output, spec: Attention, layer: int
    ) -> ov.Output:
        def extend(name: str, new: ov.Output) -> ov.Node:
            past = self.input(f"{name}.{layer}", [-1, spec.kv_heads, spec.head_size])
            whole = ops.concat([past, reshape(new, 0, spec.kv_heads, spec.head_size)], 0).output(0)
            self._outputs[f"next_{name}.{layer}"] = _last(whole, spec.window) if spec.window else whole
            return ops.transpose(reshape(whole, 0, spec.kv_heads, 1, spec.head_size), ints(1, 2, 0, 3))

        all_keys, all_values = extend("keys", keys), extend("values", values)
        grouped = reshape(queries, 0, spec.kv_heads, spec.group, spec.head_size)
        scores = ops.matmul(ops.transpose(grouped, ints(1, 2, 0, 3)), all_keys, False, True)

        seen = _length(all_keys, 2)
        key_positions, query_positions = (
            ops.range(start, seen, np.int64(1), ov.Type.i64)
            for start in (np.int64(0), ops.subtract(seen, _length(queries, 0)))
        )
        distances = ops.subtract(reshape(query_positions, -1, 1), key_positions)
        visible = ops.greater_equal(distances, np.int64(0))
        if spec.window:
            visible = ops.logical_and(visible, ops.less(distances, np.int64(spec.window)))
        masked = ops.select(visible, ops.multiply(scores, f32(spec.softmax_scale)), f32(-np.inf))
        mixed = ops.matmul(ops.softmax(masked, -1), all_values, False, False)
        return reshape(ops.transpose(mixed, ints(2, 0, 1, 3)), 0, width(queries))

    def _angles(self, name: str, pairs: int) -> ov.Output:
        half = self.input(name, [-1, pairs])
        return reshape(ops.concat([half, half], -1), 0, 1, 1, 2 * pairs)

    def _convolve(self, x: ov.Output, weights: ov.Output, spec: DeltaNet, layer: int) -> ov.Output:
        window = ops.concat([self.input(f"window.{layer}", [spec.taps - 1, spec.channels]), x], 0)
        self._outputs[f"next_window.{layer}"] = _last(window, spec.taps - 1)
        signal = reshape(ops.transpose(window, ints(1, 0)), 1, spec.channels, -1)
        mixed = ops.group_convolution(signal, reshape(weights, spec.channels, 1, 1, spec.taps), [1], [0], [0], [1])
        return ops.transpose(reshape(mixed, spec.channels, -1), ints(1, 0)).output(0)

    def _delta_rule(
        self,
        queries: ov.Output,
        keys: ov.Output,
        values: ov.Output,
        log_decay: ov.Output,
        beta: ov.Output,
        spec: DeltaNet,
        layer: int,
    ) -> ov.Output:
        heads = spec.value_heads
        key_head_of = np.arange(heads) // (heads // spec.key_heads)

        def per_value_head(x: ov.Output) -> ov.Output:
            unit = ops.normalize_l2(x, ints(-1), L2_EPSILON, "add")
            return reshape(ops.gather(unit, key_head_of, np.int64(1)), 0, heads, 1, spec.key_size)

        sequences = [
            ops.multiply(per_value_head(queries), f32(spec.key_size**-0.5)).output(0),
            per_value_head(keys),
            reshape(values, 0, heads, 1, spec.value_size),
            reshape(ops.exp(log_decay), 0, heads, 1, 1),
            reshape(beta, 0, heads, 1, 1),
        ]
        slices = [ops.parameter([1, heads, 1, width(sequence)], ov.Type.f32) for sequence in sequences]
        query, key, value, decay, strength = slices
        state_shape = [1, heads, spec.key_size, spec.value_size]
        state = ops.parameter(state_shape, ov.Type.f32)
        decayed = ops.multiply(state, decay)
        delta = ops.multiply(ops.subtract(value, ops.matmul(key, decayed, False, False)), strength)
        updated = ops.add(decayed, ops.matmul(key, delta, True, False))
        output = ops.matmul(query, updated, False, False)
        results = [ops.result(node) for node in (ops.constant([True]), updated, output)]

        loop = ops.loop(_length(values, 0), ops.constant([True]))
        loop.set_function(ov.Model(results, [*slices, state], "delta_rule"))
        loop.set_special_body_ports([-1, 0])
        for parameter, sequence in zip(slices, sequences, strict=True):
            loop.set_sliced_input(parameter, sequence, 0, 1, 1, -1, 0)
        loop.set_merged_input(state, self.input(f"state.{layer}", state_shape), results[1].output(0))
        self._outputs[f"next_state.{layer}"] = loop.get_iter_value(results[1].output(0), -1)
        outputs = loop.get_concatenated_slices(results[2].output(0), 0, 1, 1, -1, 0)
        loop.validate_and_infer_types()
        return outputs
