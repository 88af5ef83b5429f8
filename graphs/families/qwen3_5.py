"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers, with gated attention in every fourth, a vision tower and an MTP head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
from msgspec import convert

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Location, SamplingDefaults
from ovserve.graphs.extras import MTP, VISION, Mtp
from ovserve.graphs.families.llama import Llama
from ovserve.graphs.families.qwen3_5_vision import read_vision
from ovserve.graphs.hf_config.decoder import DecoderConfig, Size
from ovserve.graphs.hf_config.experts import with_experts
from ovserve.graphs.net import Net
from ovserve.graphs.specs import Attention, DeltaNet, Layer

T = TypeVar("T")
# From the model cards. Without the penalty, its thinking tends to loop.
_THINKING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
_DIRECT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
_SMALL_DIRECT = {"temperature": 1.0, "top_k": 20, "top_p": 1.0, "presence_penalty": 2.0}
_SMALL_WIDTHS = (1024, 2048)  # of the 0.8B and the 2B
_GATED_HALVES, _MTP_HALVES = ("q_proj", "output_gate"), ("fc_embedding", "fc_hidden")


class HybridConfig(DecoderConfig, kw_only=True):
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...]
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    partial_rotary_factor: float = 0.25
    mtp_num_hidden_layers: int = 0

    def gated_attention(self) -> Attention:
        plain = self.attention(qk_norm=True, gated=True)
        # The pairs take M-RoPE's three axes in turn, until rows and columns have had their share.
        shares = (self.rope_parameters or self.rope_scaling or {}).get("mrope_section", (11, 11, 10))
        axes = tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(plain.rope.pairs))
        return replace(plain, rope=replace(plain.rope, axes=axes))

    def delta_net(self) -> DeltaNet:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ModelError("config.json gives DeltaNet value heads that its key heads don't divide.")
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        return DeltaNet(*heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)


class Qwen35Mtp(Mtp):
    def input(self, net: Net[T], final: T, embedded: T) -> T:
        """The checkpoint has one product of the two side by side, which is stored as two."""
        state = net.norm(final, f"{MTP}.pre_fc_norm_hidden")
        token = net.norm(embedded, f"{MTP}.pre_fc_norm_embedding")
        hidden = net.linear(state, f"{MTP}.fc_hidden", net.width, net.width, net.form.cleared(final))
        return net.linear(token, f"{MTP}.fc_embedding", net.width, net.width, hidden)

    def keys_and_values(self, net: Net[T], hidden: T) -> tuple[T, T]:
        assert self.layer.attention
        x = net.norm(hidden, f"{MTP}.layers.0.input_layernorm")
        return net.keys_and_values(x, f"{MTP}.layers.0.self_attn", self.layer.attention)


class Qwen35(Llama):
    root_markers = {  # noqa: RUF012
        MTP: ("pre_fc_norm_hidden.weight",),
        VISION: ("patch_embed.proj.weight", "pos_embed.weight"),
    }

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        sizes = convert(config.get("text_config", config), HybridConfig)
        full, linear = (Layer(mixer, sizes.mlp()) for mixer in (sizes.gated_attention(), sizes.delta_net()))
        return replace(
            sizes.build(cls, [full if kind == "full_attention" else linear for kind in sizes.layer_types]),
            tied=bool(config.get("tie_word_embeddings") or sizes.tie_word_embeddings),
            vision=read_vision(config) if config.get("vision_config") else None,
            mtp=Qwen35Mtp(full) if sizes.mtp_num_hidden_layers > 0 else None,
        )

    @classmethod
    def sampling(cls, config: Mapping[str, Any], *, thinking: bool) -> SamplingDefaults | None:
        small = config.get("text_config", config).get("hidden_size") in _SMALL_WIDTHS
        return _THINKING if thinking else _SMALL_DIRECT if small else _DIRECT

    def locate(self, name: str, shape: tuple[int, ...]) -> Location:
        plain, (module, _, leaf) = super().locate(name, shape), name.rpartition(".")
        if name.startswith(VISION):
            return plain
        if leaf == "decay_rate":
            return Location(f"{module}.A_log", shape, finish=lambda values: -np.exp(values))
        if leaf in _MTP_HALVES:
            rows, columns = shape
            return Location(f"{MTP}.fc.weight", (rows, 2 * columns), first_column=_MTP_HALVES.index(leaf) * columns)
        if "norm" in leaf and not module.endswith("linear_attn"):  # but for DeltaNet's, norms scale by 1 + weight
            return replace(plain, finish=lambda values: values + 1)
        module, projection, kind = plain.key.rsplit(".", 2) if module else ("", "", "")
        if projection in _GATED_HALVES:  # each head has its query rows and then its gate rows
            size = next(layer.attention for layer in self.every_layer if layer.attention).head_size
            starts = range(_GATED_HALVES.index(projection) * size, 2 * shape[0], 2 * size)
            halves = [range(start, start + size) for start in starts]
            return Location(f"{module}.q_proj.{kind}", (2 * shape[0], *shape[1:]), halves)
        return plain


class Qwen35Moe(Qwen35):
    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        return with_experts(super().read(config), config.get("text_config", config) | {"norm_topk_prob": True})

    @classmethod
    def sampling(cls, config: Mapping[str, Any], *, thinking: bool) -> SamplingDefaults | None:
        return _THINKING if thinking else _DIRECT
