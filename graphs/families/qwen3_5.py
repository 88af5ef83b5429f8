"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers, with gated attention in every fourth."""

from typing import Any

from msgspec import convert, structs

from ovserve.graphs.architecture import Architecture, DeltaNet, LayerKind, Size
from ovserve.graphs.errors import ModelError
from ovserve.graphs.families.config import DecoderConfig
from ovserve.graphs.families.experts import with_experts


class _Config(DecoderConfig, kw_only=True):
    layer_types: tuple[LayerKind, ...]
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    partial_rotary_factor: float = 0.25


def read(config: dict[str, Any]) -> Architecture:
    text = convert(config.get("text_config", config), _Config)
    if text.linear_num_value_heads % text.linear_num_key_heads:
        raise ModelError("config.json gives DeltaNet value heads that its key heads don't divide.")
    # M-RoPE gives text the same position on all three axes, which is plain RoPE.
    return structs.replace(
        text.architecture(normalised=True, gated=True),
        layers=text.layer_types,
        tied=bool(config.get("tie_word_embeddings", text.tie_word_embeddings)),
        delta_net=DeltaNet(
            text.linear_num_key_heads,
            text.linear_num_value_heads,
            text.linear_key_head_dim,
            text.linear_value_head_dim,
            text.linear_conv_kernel_dim,
        ),
        zero_centred_norms=True,
    )


def read_moe(config: dict[str, Any]) -> Architecture:
    return with_experts(read(config), config.get("text_config", config) | {"norm_topk_prob": True})
