"""The modules that families make their blocks of. Each finds its weights by name, and builds itself in a `Form`."""

from typing import Generic, TypeVar

from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights, Form
from ovserve.graphs.specs import Attention, DeltaNet, Experts, Layer, Mlp
from ovserve.graphs.weights import Weights

T = TypeVar("T")


class Net(Generic[T]):
    """A module that is given the `residual` stream adds its result to it, within its last product."""

    def __init__(self, weights: Weights, form: Form[T], width: int, biased: tuple[str, ...]) -> None:
        self.weights, self.form, self.width, self._biased = weights, form, width, biased

    def norm(self, x: T, name: str, size: int | None = None) -> T:
        """An RMS norm, of the whole width or of each head of this `size`."""
        return self.form.rms_norm(x, self.weights.floats(name, (size or self.width,)))

    def linear(self, x: T, name: str, rows: int, columns: int, residual: T | None = None) -> T:
        result = self.form.linear(x, self.weights.matrix(name, rows, columns), residual)
        if name.rpartition(".")[2] in self._biased:
            return self.form.add_bias(result, self.weights.floats(f"{name}.bias", (rows,)))
        return result

    def mixer(self, x: T, name: str, layer: Layer, index: int, residual: T | None = None) -> T:
        if isinstance(layer.mixer, Attention):
            return self.attention(x, f"{name}.self_attn", layer.mixer, index, residual)
        return self.delta_net(x, f"{name}.linear_attn", layer.mixer, index, residual)

    def feed_forward(self, x: T, name: str, layer: Layer, residual: T) -> T:
        if isinstance(layer.feed_forward, Mlp):
            return self.mlp(x, f"{name}.mlp", layer.feed_forward, residual)
        return self.experts(x, f"{name}.mlp", layer.feed_forward, residual)

    def attention(self, x: T, name: str, spec: Attention, index: int, residual: T | None = None) -> T:
        mixed = self.form.attention(self.queries(x, name, spec), *self.keys_and_values(x, name, spec), spec, index)
        if spec.gated:
            gates = self.linear(x, f"{name}.output_gate", spec.query_width, self.width)
            mixed = self.form.gate(mixed, gates, "sigmoid")
        return self.linear(mixed, f"{name}.o_proj", self.width, spec.query_width, residual)

    def queries(self, x: T, name: str, spec: Attention) -> T:
        return self._positioned(self.linear(x, f"{name}.q_proj", spec.query_width, self.width), f"{name}.q_norm", spec)

    def keys_and_values(self, x: T, name: str, spec: Attention) -> tuple[T, T]:
        keys = self.linear(x, f"{name}.k_proj", spec.kv_width, self.width)
        values = self.linear(x, f"{name}.v_proj", spec.kv_width, self.width)
        return self._positioned(keys, f"{name}.k_norm", spec), values

    def delta_net(self, x: T, name: str, spec: DeltaNet, index: int, residual: T | None = None) -> T:
        mixed = self.form.delta_net(
            self.linear(x, f"{name}.in_proj_qkv", spec.channels, self.width),
            self.linear(x, f"{name}.in_proj_z", spec.value_width, self.width),
            self.linear(x, f"{name}.in_proj_a", spec.value_heads, self.width),
            self.linear(x, f"{name}.in_proj_b", spec.value_heads, self.width),
            DeltaNetWeights(
                convolution=self.weights.floats(f"{name}.conv1d", (spec.channels, 1, spec.taps)),
                decay_rate=self.weights.floats(f"{name}.decay_rate", (spec.value_heads,)),
                decay_bias=self.weights.floats(f"{name}.dt_bias", (spec.value_heads,)),
                gain=self.weights.floats(f"{name}.norm", (spec.value_size,)),
            ),
            spec,
            index,
        )
        return self.linear(mixed, f"{name}.out_proj", self.width, spec.value_width, residual)

    def mlp(self, x: T, name: str, spec: Mlp, residual: T | None = None) -> T:
        return self.linear(self._glu(x, name, spec), f"{name}.down_proj", self.width, spec.width, residual)

    def experts(self, x: T, name: str, spec: Experts, residual: T) -> T:
        weights = ExpertWeights(
            gate=self.weights.matrix(f"{name}.experts.gate_proj", spec.count * spec.width, self.width),
            up=self.weights.matrix(f"{name}.experts.up_proj", spec.count * spec.width, self.width),
            down=self.weights.matrix(f"{name}.experts.down_proj", spec.count * self.width, spec.width),
        )
        logits = self.linear(x, f"{name}.gate", spec.count, self.width)
        hidden = self.form.experts(x, logits, weights, spec, residual)
        if not spec.shared_width:
            return hidden
        # The shared expert's gate is one number for each token, so it can come before the last product.
        values = self._glu(x, f"{name}.shared_expert", Mlp(spec.shared_width))
        values = self.form.gate(values, self.linear(x, f"{name}.shared_expert_gate", 1, self.width), "sigmoid")
        return self.linear(values, f"{name}.shared_expert.down_proj", self.width, spec.shared_width, hidden)

    def _positioned(self, x: T, norm: str, spec: Attention) -> T:
        return self.form.rotate(self.norm(x, norm, spec.head_size) if spec.qk_norm else x, spec)

    def _glu(self, x: T, name: str, spec: Mlp) -> T:
        gates = self.linear(x, f"{name}.gate_proj", spec.width, self.width)
        return self.form.gate(self.linear(x, f"{name}.up_proj", spec.width, self.width), gates, spec.activation)
