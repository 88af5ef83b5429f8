"""What the forms that are OpenVINO graphs share: all but their constants and the two ways of mixing tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights, ModelShape
from ovserve.graphs.runtime import ops, ov
from ovserve.graphs.specs import ActivationName, Attention, DeltaNet, Experts, Rope
from ovserve.graphs.weights import Matrix, Tensor

f32 = np.float32
L2_EPSILON = 1e-6


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def reshape(x: ov.Output, *shape: int) -> ov.Output:
    """A 0 keeps that dimension."""
    return ops.reshape(x, ints(*shape), True).output(0)


def split(x: ov.Output, *widths: int) -> list[ov.Output]:
    return ops.variadic_split(x, np.int64(len(x.partial_shape) - 1), ints(*widths)).outputs()


def width(x: ov.Output) -> int:
    return x.partial_shape[-1].get_length()


def swish(x: ov.Output) -> ov.Output:
    # `ops.swish` adds a second input, which OpenVINO's fusions don't match.
    return ov.utils.node_factory.NodeFactory("opset4").create("Swish", [x], {}).output(0)


_ACTIVATIONS: dict[ActivationName, Callable[[ov.Output], ov.Output | ov.Node]] = {
    "silu": swish,
    "sigmoid": ops.sigmoid,
    "gelu_tanh": lambda x: ops.gelu(x, "TANH"),
}


def angle_inputs(model: ModelShape, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The cosines and sines of each RoPE, by the names of their inputs."""
    return {
        _angle_name(model, rope, function): values
        for rope in model.ropes
        for function, values in zip(("cos", "sin"), rope.angles(positions), strict=True)
    }


def _angle_name(model: ModelShape, rope: Rope, function: str) -> str:
    return f"{function}.{index}" if (index := model.ropes.index(rope)) else function


class GraphForm(ABC):
    # The axes of an activation that lie between its tokens and its width.
    middle_axes: tuple[int, ...] = ()

    def __init__(self, model: ModelShape) -> None:
        self._model = model
        self._inputs: dict[str, ov.op.Parameter] = {}
        self._outputs: dict[str, ov.Output] = {}

    def input(self, name: str, shape: Sequence[int], element: ov.Type = ov.Type.f32) -> ov.Output:
        """The input of this name, made on first use. -1 is a dynamic dimension."""
        if name not in self._inputs:
            self._inputs[name] = ops.parameter(list(shape), element, name=name)
            self._inputs[name].output(0).set_names({name})
        return self._inputs[name].output(0)

    @property
    def embedded(self) -> ov.Output:
        return self.input("embedded", [-1, *self.middle_axes, self._model.hidden])

    def hidden(self) -> ov.Output:
        return self.input("hidden", [-1, *self.middle_axes, self._model.hidden])

    def finish(self, name: str, **outputs: ov.Output) -> ov.Model:
        outputs |= self._outputs
        for output_name, output in outputs.items():
            output.add_names({output_name})
        return ov.Model([ops.result(output) for output in outputs.values()], list(self._inputs.values()), name)

    def linear(self, x: ov.Output, matrix: Matrix, residual: ov.Output | None) -> ov.Output:
        product = self._product(x, matrix, (matrix.rows,))
        return (product if residual is None else ops.add(residual, product)).output(0)

    def experts(
        self, x: ov.Output, logits: ov.Output, weights: ExpertWeights, spec: Experts, residual: ov.Output
    ) -> ov.Output:
        return ops.add(residual, self._mix_experts(x, logits, weights, spec)).output(0)

    def route(self, logits: ov.Output, spec: Experts) -> tuple[ov.Output, ov.Output]:
        """The weights of each token's experts, and their numbers."""
        return self._choose(logits, spec)[:2]

    def _choose(self, logits: ov.Output, spec: Experts) -> tuple[ov.Output, ov.Output, ov.Node]:
        probabilities = ops.softmax(logits, 1)
        mixture, chosen = ops.topk(probabilities, spec.top_k, -1, "max", "value").outputs()
        if spec.renormalise:
            mixture = ops.divide(mixture, ops.reduce_sum(mixture, ints(-1), True)).output(0)
        return mixture, chosen, probabilities

    def cleared(self, residual: ov.Output) -> ov.Output | None:
        return None

    def end_block(self) -> None:  # noqa: B027
        """OpenVINO works out the lifetimes itself."""

    def add(self, x: ov.Output, other: ov.Output) -> ov.Output:
        return ops.add(x, other).output(0)

    def scale(self, x: ov.Output, factors: Tensor | float) -> ov.Output:
        return ops.multiply(x, self.constant(factors) if isinstance(factors, Tensor) else f32(factors)).output(0)

    def add_bias(self, x: ov.Output, bias: Tensor) -> ov.Output:
        return ops.add(x, self.constant(bias)).output(0)

    def rms_norm(self, x: ov.Output, gain: Tensor) -> ov.Output:
        size, whole = gain.size, width(x)
        heads = x if size == whole else self._shaped(x, whole // size, size)
        mean_square = ops.reduce_mean(ops.power(heads, f32(2)), ints(-1), True)
        scale = ops.power(ops.sqrt(ops.add(mean_square, f32(self._model.epsilon))), f32(-1))
        normalised = ops.multiply(ops.multiply(heads, scale), self.constant(gain)).output(0)
        return normalised if size == whole else self._shaped(normalised, whole)

    def rotate(self, x: ov.Output, spec: Attention) -> ov.Output:
        """As transformers writes it, which OpenVINO fuses into one op."""
        size, pairs = spec.head_size, spec.rope.pairs
        heads = reshape(x, 0, width(x) // size, 1, size)
        turning, *still = split(heads, 2 * pairs, size - 2 * pairs) if size > 2 * pairs else [heads]
        low, high = split(turning, pairs, pairs)
        across = ops.concat([ops.multiply(high, f32(-1)), low], -1)
        cos, sin = (self._angles(_angle_name(self._model, spec.rope, name), pairs) for name in ("cos", "sin"))
        turned = ops.add(ops.multiply(turning, cos), ops.multiply(across, sin))
        return self._shaped(ops.concat([turned, *still], -1) if still else turned, width(x))

    def gate(self, x: ov.Output, gates: ov.Output, activation: ActivationName) -> ov.Output:
        return ops.multiply(_ACTIVATIONS[activation](gates), x).output(0)

    def delta_net(
        self,
        qkv: ov.Output,
        z: ov.Output,
        a: ov.Output,
        b: ov.Output,
        weights: DeltaNetWeights,
        spec: DeltaNet,
        layer: int,
    ) -> ov.Output:
        mixed = swish(self._convolve(qkv, self.constant(weights.convolution), spec, layer))
        queries, keys, values = split(mixed, spec.key_width, spec.key_width, spec.value_width)
        rate = ops.softplus(ops.add(a, self.constant(weights.decay_bias)))
        log_decay = ops.multiply(rate, self.constant(weights.decay_rate))
        outputs = self._delta_rule(
            reshape(queries, 0, spec.key_heads, spec.key_size),
            reshape(keys, 0, spec.key_heads, spec.key_size),
            reshape(values, 0, spec.value_heads, spec.value_size),
            reshape(log_decay, 0, spec.value_heads),
            reshape(ops.sigmoid(b), 0, spec.value_heads),
            spec,
            layer,
        )
        return self.gate(self.rms_norm(self._shaped(outputs, spec.value_width), weights.gain), z, "silu")

    def _shaped(self, x: ov.Output | ov.Node, *shape: int) -> ov.Output:
        """An activation that has this shape for each token."""
        return reshape(x, -1, *self.middle_axes, *shape)

    def _mix_experts(self, x: ov.Output, logits: ov.Output, weights: ExpertWeights, spec: Experts) -> ov.Output:
        """Every expert on every token: the pattern that OpenVINO fuses into a product of the chosen ones alone.

        A GPU without matrix engines doesn't fuse it, and decompresses all the experts when it compiles.
        """
        (mixture, chosen, probabilities), count, hidden = self._choose(logits, spec), width(logits), width(x)

        def product(inputs: ov.Node, matrix: Matrix) -> ov.Node:
            return self._product(inputs, matrix, (count, matrix.rows // count))

        flat = ops.reshape(reshape(x, 0, 1, hidden), ints(-1, hidden), False)
        tiled = ops.reshape(ops.tile(flat, ints(count, 1)), ints(count, -1, hidden), False)
        results = product(ops.multiply(swish(product(tiled, weights.gate)), product(tiled, weights.up)), weights.down)
        zeros = ops.broadcast(f32(0), ops.shape_of(probabilities))
        spread = ops.transpose(ops.scatter_elements_update(zeros, chosen, mixture, np.int32(1)), ints(1, 0))
        spread = ops.unsqueeze(ops.reshape(spread, ints(count, -1, 1), False), ints(-1))
        weighted = ops.multiply(ops.reshape(results, ints(count, -1, 1, hidden), False), spread)
        return self._shaped(ops.reduce_sum(weighted, ints(0), False), hidden)

    def _product(self, x: ov.Output, matrix: Matrix, rows: tuple[int, ...]) -> ov.Node:
        if matrix.input_scales:
            x = ops.multiply(x, self.constant(matrix.input_scales))
        return ops.matmul(x, self._decompressed(matrix, *rows), False, True)

    def _decompressed(self, matrix: Matrix, *rows: int) -> ov.Node:
        """The matrix as [*rows, the rest], in the pattern that NNCF writes and OpenVINO's plugins keep compressed."""
        rest, group = matrix.values.size // math.prod(rows), matrix.columns // matrix.groups
        groups = rows if rest == group else (*rows, rest // group)
        values = self.constant(matrix.values.reshaped(*groups, group))
        if matrix.scales:
            values = ops.convert(values, ov.Type.f16)
            if matrix.zeros:
                values = ops.subtract(
                    values, ops.convert(self.constant(matrix.zeros.reshaped(*groups, 1)), ov.Type.f16)
                )
            values = ops.multiply(values, self.constant(matrix.scales.reshaped(*groups, 1)))
        if rest != group:
            values = ops.reshape(values, ints(*rows, rest), False)
        return ops.convert(values, ov.Type.f32)

    @abstractmethod
    def constant(self, tensor: Tensor) -> ov.Output: ...

    @abstractmethod
    def _angles(self, name: str, pairs: int) -> ov.Output:
        """The cosines or the sines for both halves of a head: [tokens, 1, 1, 2 x pairs]."""

    @abstractmethod
    def attention(
        self, queries: ov.Output, keys: ov.Output, values: ov.Output, spec: Attention, layer: int
    ) -> ov.Output: ...

    @abstractmethod
    def _convolve(self, x: ov.Output, weights: ov.Output, spec: DeltaNet, layer: int) -> ov.Output: ...

    @abstractmethod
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
        """Queries and keys arrive before their L2 norms."""
