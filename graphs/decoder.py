"""The decoder that every family shares, written once against `Form`."""

from collections.abc import Callable
from typing import TypeVar

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights, Form
from ovserve.graphs.weights import Weights

T = TypeVar("T")
MTP = "mtp"
_MTP_LAYER = f"{MTP}.layers.0"
# Drafts are chosen among these. A tokenizer numbers its merges by frequency, so they are the commonest.
FREQUENT_TOKENS = 32_768


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self._model = architecture
        self._weights = weights

    def layers(self, form: Form[T], hidden: T, indices: range) -> T:
        for index in indices:
            mixer = self._attention if self._model.layers[index] == "full_attention" else self._delta_net
            hidden = self._layer(form, hidden, f"layers.{index}", index, mixer, sparse=self._model.is_sparse(index))
        return hidden

    def mtp(self, form: Form[T], final: T, embedded: T) -> T:
        """From a token's final state and the next one's embedding, a final state for that next token."""
        hidden, sparse = self._mtp_input(form, final, embedded), self._model.experts is not None
        hidden = self._layer(form, hidden, _MTP_LAYER, len(self._model.layers), self._attention, sparse=sparse)
        return self._norm(form, hidden, f"{MTP}.norm")

    def mtp_keys(self, form: Form[T], final: T, embedded: T) -> tuple[T, T, int]:
        """The keys and values alone of the MTP head's layer, and its number."""
        x = self._norm(form, self._mtp_input(form, final, embedded), f"{_MTP_LAYER}.input_layernorm")
        return *self._keys_and_values(form, x, f"{_MTP_LAYER}.self_attn"), len(self._model.layers)

    def head(self, form: Form[T], hidden: T) -> tuple[T, T]:
        """The final hidden state, and the scores of the vocabulary."""
        final = self._norm(form, hidden, "norm")
        return final, self._project(form, final, "head", self._model.vocabulary, self._model.hidden)

    def _layer(self, form: Form[T], hidden: T, name: str, index: int, mixer: Callable[..., T], *, sparse: bool) -> T:
        hidden = mixer(form, hidden, self._norm(form, hidden, f"{name}.input_layernorm"), name, index)
        form.end_block()
        x = self._norm(form, hidden, f"{name}.post_attention_layernorm")
        hidden = (self._experts if sparse else self._mlp)(form, hidden, x, f"{name}.mlp")
        form.end_block()
        return hidden

    def _mtp_input(self, form: Form[T], final: T, embedded: T) -> T:
        """The checkpoint has one product of the two side by side, which is stored as two."""
        width = self._model.hidden
        state = self._norm(form, final, f"{MTP}.pre_fc_norm_hidden")
        token = self._norm(form, embedded, f"{MTP}.pre_fc_norm_embedding")
        hidden = self._project(form, state, f"{MTP}.fc_hidden", width, width, form.cleared(final))
        return self._project(form, token, f"{MTP}.fc_embedding", width, width, hidden)

    def _keys_and_values(self, form: Form[T], x: T, name: str) -> tuple[T, T]:
        shape, width = self._model.attention, self._model.hidden
        keys = self._project(form, x, f"{name}.k_proj", shape.key_heads * shape.size, width)
        values = self._project(form, x, f"{name}.v_proj", shape.key_heads * shape.size, width)
        return form.rotate(self._norm(form, keys, f"{name}.k_norm", shape.size) if shape.normalised else keys), values

    def _attention(self, form: Form[T], hidden: T, x: T, layer: str, index: int) -> T:
        name, shape, width = f"{layer}.self_attn", self._model.attention, self._model.hidden
        query_width = shape.heads * shape.size
        queries = self._project(form, x, f"{name}.q_proj", query_width, width)
        if shape.normalised:
            queries = self._norm(form, queries, f"{name}.q_norm", shape.size)
        mixed = form.attention(form.rotate(queries), *self._keys_and_values(form, x, name), index)
        if shape.gated:
            mixed = form.gate(mixed, self._project(form, x, f"{name}.output_gate", query_width, width), silu=False)
        return self._project(form, mixed, f"{name}.o_proj", width, query_width, hidden)

    def _delta_net(self, form: Form[T], hidden: T, x: T, layer: str, index: int) -> T:
        name, shape, width = f"{layer}.linear_attn", self._model.delta_net, self._model.hidden
        assert shape is not None
        mixed = form.delta_net(
            self._project(form, x, f"{name}.in_proj_qkv", shape.channels, width),
            self._project(form, x, f"{name}.in_proj_z", shape.value_width, width),
            self._project(form, x, f"{name}.in_proj_a", shape.value_heads, width),
            self._project(form, x, f"{name}.in_proj_b", shape.value_heads, width),
            DeltaNetWeights(
                convolution=self._weights.floats(f"{name}.conv1d", (shape.channels, 1, shape.taps)),
                decay_rate=self._weights.floats(f"{name}.decay_rate", (shape.value_heads,)),
                decay_bias=self._weights.floats(f"{name}.dt_bias", (shape.value_heads,)),
                gain=self._weights.floats(f"{name}.norm", (shape.value_size,)),
            ),
            index,
        )
        return self._project(form, mixed, f"{name}.out_proj", width, shape.value_width, hidden)

    def _mlp(self, form: Form[T], hidden: T, x: T, name: str) -> T:
        inner = self._model.intermediate
        values = self._swiglu(form, x, name, inner)
        return self._project(form, values, f"{name}.down_proj", self._model.hidden, inner, hidden)

    def _experts(self, form: Form[T], hidden: T, x: T, name: str) -> T:
        shape, width = self._model.experts, self._model.hidden
        assert shape is not None
        weights = ExpertWeights(
            gate=self._weights.matrix(f"{name}.experts.gate_proj", shape.count * shape.width, width),
            up=self._weights.matrix(f"{name}.experts.up_proj", shape.count * shape.width, width),
            down=self._weights.matrix(f"{name}.experts.down_proj", shape.count * width, shape.width),
        )
        hidden = form.experts(x, self._project(form, x, f"{name}.gate", shape.count, width), weights, hidden)
        if not shape.shared_width:
            return hidden
        # The shared expert's gate is one number for each token, so it can come before the last product.
        values = self._swiglu(form, x, f"{name}.shared_expert", shape.shared_width)
        values = form.gate(values, self._project(form, x, f"{name}.shared_expert_gate", 1, width), silu=False)
        return self._project(form, values, f"{name}.shared_expert.down_proj", width, shape.shared_width, hidden)

    def _swiglu(self, form: Form[T], x: T, name: str, inner: int) -> T:
        gates = self._project(form, x, f"{name}.gate_proj", inner, self._model.hidden)
        return form.gate(self._project(form, x, f"{name}.up_proj", inner, self._model.hidden), gates, silu=True)

    def _norm(self, form: Form[T], x: T, name: str, size: int | None = None) -> T:
        return form.rms_norm(x, self._weights.floats(name, (size or self._model.hidden,)))

    def _project(self, form: Form[T], x: T, name: str, rows: int, columns: int, residual: T | None = None) -> T:
        result = form.linear(x, self._weights.matrix(name, rows, columns), residual)
        if name.rpartition(".")[2] in self._model.biased:
            return form.add_bias(result, self._weights.floats(f"{name}.bias", (rows,)))
        return result
