"""Llama, and the pre-norm block that many other families share with it."""

from typing import Any, Self, TypeVar

from msgspec import convert

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.hf_config.decoder import DecoderConfig
from ovserve.graphs.net import Net
from ovserve.graphs.specs import Layer

T = TypeVar("T")


class Llama(Architecture):
    adopts_exports = True

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        sizes = convert(config, DecoderConfig)
        return sizes.build(cls, [Layer(sizes.attention(), sizes.mlp())] * sizes.num_hidden_layers)

    def block(self, net: Net[T], hidden: T, name: str, index: int) -> T:
        layer = self.layer(index)
        hidden = net.mixer(net.norm(hidden, f"{name}.input_layernorm"), name, layer, index, hidden)
        net.form.end_block()
        hidden = net.feed_forward(net.norm(hidden, f"{name}.post_attention_layernorm"), name, layer, hidden)
        net.form.end_block()
        return hidden
