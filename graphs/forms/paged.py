"""The form for GPUs, and for CPUs that the kernels don't cover: OpenVINO's paged ops.

These ops are private to OpenVINO, and only this module touches them.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ovserve.graphs.forms.form import ExpertWeights, ModelShape
from ovserve.graphs.forms.fused_experts import regrouped
from ovserve.graphs.forms.graph import L2_EPSILON, GraphForm, ints, reshape, swish, width
from ovserve.graphs.runtime import ops, ov
from ovserve.graphs.specs import Attention, DeltaNet, Experts
from ovserve.graphs.weights import Matrix, Tensor
from ovserve.system.mapped_file import lend

# Inputs that hold caches are named `KIND.LAYER`. The plugin picks their type and layout when it compiles.
KV_CACHES = ("key_cache", "value_cache")
STATE_TABLES = ("conv_state_table", "gated_delta_state_table")

_SMALL_MATRIX = 2 << 20

# The inputs of PagedAttention after `max_context_len` are for features that we don't use:
# score aggregation, cache rotation, XAttention, sinks, adaptive eviction, token types and query bias.
_NO_INTS, _NO_FLOATS, _ZERO = (ov.Type.i32, (0,)), (ov.Type.f32, (0,)), (ov.Type.i32, ())
_UNUSED_INPUTS = [
    *(_NO_INTS, _NO_INTS, _NO_INTS, _NO_FLOATS, _NO_FLOATS, _ZERO, _ZERO, (ov.Type.f32, (0, 0, 0, 0))),
    *(_ZERO, _NO_INTS, _NO_INTS, _NO_INTS, _NO_INTS, (ov.Type.u8, (0,)), _NO_INTS),
]


def table_inputs(window: int) -> list[str]:
    """The names of the inputs that describe the block tables of the layers which have this window."""
    return [f"{name}.{window}" if window else name for name in ("past", "blocks", "block_begins", "longest")]


def _neutral(element: ov.Type, shape: tuple[int, ...]) -> ov.Output:
    return ov.op.Constant(element, ov.Shape(shape), [] if shape else [0]).output(0)


def _flat(x: ov.Output) -> ov.Output:
    return reshape(x, -1, width(x))


@cache
def _plugin_ops() -> ov.utils.node_factory.NodeFactory:
    """The recurrent ops are in no opset, but the CPU plugin exports them as extensions."""
    factory = ov.utils.node_factory.NodeFactory()
    factory.add_extension(str(next((Path(ov.__file__).parent / "libs").glob("*openvino_*_cpu_plugin*"))))
    return factory


class PagedForm(GraphForm):
    # As in optimum-intel's exports, which are all that Intel tests. On [tokens, width] the GPU's products go wrong.
    middle_axes = (1,)

    def __init__(self, model: ModelShape, *, gather_experts: bool = False) -> None:
        """The graph borrows the weights' memory, so `borrowed` must outlive it and whatever is compiled from it."""
        super().__init__(model)
        self._gather_experts = gather_experts
        self.borrowed: list[np.ndarray] = []

    def constant(self, tensor: Tensor) -> ov.Output:
        self.borrowed.append(values := tensor.values)
        shared = ov.Tensor(lend(values), ov.Shape(tensor.shape), getattr(ov.Type, tensor.element))
        constant = ov.op.Constant(shared, shared_memory=True)
        constant.friendly_name = tensor.name
        return constant.output(0)

    def pick(self, hidden: ov.Output) -> ov.Output:
        return ops.gather(hidden, self._indices("picked"), np.int64(0)).output(0)

    def attention(
        self, queries: ov.Output, keys: ov.Output, values: ov.Output, spec: Attention, layer: int
    ) -> ov.Output:
        past, blocks, block_begins, longest = table_inputs(spec.window)
        node = ov.op._PagedAttentionExtension(
            [
                *map(_flat, (queries, keys, values)),
                *(self.input(f"{kind}.{layer}", [-1] * 4, ov.Type.dynamic) for kind in KV_CACHES),
                *map(self._indices, (past, "begins", blocks, block_begins)),
                ops.constant(np.float32(spec.softmax_scale)).output(0),
                ops.constant(np.int32(spec.window)).output(0),
                _neutral(*_NO_FLOATS),  # no ALiBi
                self.input(longest, [], ov.Type.i32),
                *(_neutral(*unused) for unused in _UNUSED_INPUTS),
            ]
        )
        for kind in "kv":
            node.get_rt_info()[f"num_{kind}_heads"] = spec.kv_heads
            node.get_rt_info()[f"{kind}_head_size"] = spec.head_size
        return self._shaped(node.output(0), width(queries))

    def _angles(self, name: str, pairs: int) -> ov.Output:
        return self.input(name, [-1, 1, 1, 2 * pairs])

    def _decompressed(self, matrix: Matrix, *rows: int) -> ov.Node:
        # Routers and gates go in as float32, which a GPU without float16 arithmetic can't convert them to.
        if matrix.bits == 16 and matrix.values.size <= _SMALL_MATRIX:
            matrix = Matrix(replace(matrix.values, element="f32", data=matrix.decompress()))
        return super()._decompressed(matrix, *rows)

    def _mix_experts(self, x: ov.Output, logits: ov.Output, weights: ExpertWeights, spec: Experts) -> ov.Output:
        if self._gather_experts:
            return self._gather(x, _flat(logits), weights, spec)
        # The router fuses only as a product of [tokens, width], so that is how it is taken again.
        inputs, router = logits.get_node().input_values()
        logits = ops.matmul(_flat(inputs), router, False, True).output(0)
        return super()._mix_experts(x, logits, regrouped(weights, spec.count), spec)

    def _gather(self, x: ov.Output, logits: ov.Output, weights: ExpertWeights, spec: Experts) -> ov.Output:
        """Takes the chosen experts from a 2-D table, which stays compressed on any GPU.

        It decompresses them for each token, so its scratch memory grows with the tokens in a step.
        """
        mixture, chosen = self.route(logits, spec)
        count, top = width(logits), width(chosen)
        indices, axis = reshape(chosen, -1), np.int64(0)

        def product(inputs: ov.Node, matrix: Matrix) -> ov.Node:
            gathered = ops.gather(self._decompressed(matrix, count), indices, axis)
            return ops.matmul(inputs, reshape(gathered, -1, top, matrix.rows // count, matrix.columns), False, True)

        tokens = reshape(x, 0, 1, 1, width(x))
        results = product(ops.multiply(swish(product(tokens, weights.gate)), product(tokens, weights.up)), weights.down)
        return ops.reduce_sum(ops.multiply(results, reshape(mixture, 0, top, 1, 1)), ints(1), False).output(0)

    def _convolve(self, x: ov.Output, weights: ov.Output, spec: DeltaNet, layer: int) -> ov.Output:
        table = self.input(f"{STATE_TABLES[0]}.{layer}", [-1, spec.channels, spec.taps], ov.Type.dynamic)
        no_bias = ops.constant(np.zeros(width(x), np.float32))
        inputs = [_flat(x), table, weights, no_bias, *self._slots()]
        return self._shaped(_plugin_ops().create("PagedCausalConv1D", inputs, {}), spec.channels)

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
        # With a fixed type here, the plugin would convert the table and update only its copy.
        table_shape = [-1, spec.value_heads, spec.value_size, spec.key_size]
        table = self.input(f"{STATE_TABLES[1]}.{layer}", table_shape, ov.Type.dynamic)
        inputs = [queries, keys, values, table, log_decay, beta, *self._slots()]
        norms = {"use_qk_l2norm": True, "q_l2_norm_eps": L2_EPSILON, "k_l2_norm_eps": L2_EPSILON}
        return _plugin_ops().create("PagedGatedDeltaNet", inputs, norms).output(0)

    def _indices(self, name: str) -> ov.Output:
        return self.input(name, [-1], ov.Type.i32)

    def _slots(self) -> list[ov.Output]:
        return [self._indices(name) for name in ("begins", "slots", "slot_begins", "past", "intervals")]
