"""A family that is unlike the shipped ones, to show that one file is enough. It follows the dense core of Gemma 4.

Its blocks have norms on both sides, its embeddings are scaled, and its sliding and full layers differ in their head
sizes, KV heads and RoPE.
"""

import sys
from dataclasses import replace

import numpy as np

from ovserve.graphs import families
from ovserve.graphs.architecture import Architecture, Location
from ovserve.graphs.hf_config.rope import read_rope
from ovserve.graphs.specs import FULL_ATTENTION, Attention, Layer, Mlp


class Example(Architecture):
    @classmethod
    def read(cls, config):
        layers, context = [], config["max_position_embeddings"]
        for index, kind in enumerate(config["layer_types"]):
            own = config | config["per_layer_config"].get(str(index), {})
            rope, _ = read_rope(config["rope_parameters"][kind], own["head_dim"], context)
            window = config["sliding_window"] if kind == "sliding_attention" else FULL_ATTENTION
            heads = own["num_attention_heads"], own["num_key_value_heads"], own["head_dim"]
            attention = Attention(*heads, rope, window, scale=1.0, qk_norm=True)
            layers.append(Layer(attention, Mlp(config["intermediate_size"], "gelu_tanh")))
        return cls(config["vocab_size"], config["hidden_size"], tuple(layers), config["rms_norm_eps"], context, True)

    def embed(self, net, hidden):
        return net.form.scale(hidden, self.hidden**0.5)

    def block(self, net, hidden, name, index):
        form, layer, spec = net.form, self.layer(index), self.layer(index).attention
        x, attention = net.norm(hidden, f"{name}.input_layernorm"), f"{name}.self_attn"
        keys, values = net.keys_and_values(x, attention, spec)
        values = net.norm(values, f"{attention}.v_norm", spec.head_size)
        x = form.attention(net.queries(x, attention, spec), keys, values, spec, index)
        x = net.linear(x, f"{attention}.o_proj", self.hidden, spec.query_width)
        hidden = form.add(hidden, net.norm(x, f"{name}.post_attention_layernorm"))
        form.end_block()
        x = net.mlp(net.norm(hidden, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp", layer.feed_forward)
        hidden = form.add(hidden, net.norm(x, f"{name}.post_feedforward_layernorm"))
        hidden = form.scale(hidden, net.weights.floats(f"{name}.layer_scalar", (1,)))
        form.end_block()
        return hidden

    def locate(self, name, shape):
        if name.endswith("v_norm"):  # which has no gain
            return replace(super().locate(name.replace("v_norm", "k_norm"), shape), finish=np.ones_like)
        return Location(name, shape) if name.endswith("layer_scalar") else super().locate(name, shape)


def register(patch):
    patch.setitem(sys.modules, f"{families.__name__}.example", sys.modules[__name__])
    patch.setitem(families.FAMILIES, "example:Example", ("gemma4_text",))
