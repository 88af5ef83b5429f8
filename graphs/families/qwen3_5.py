"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers, with gated attention in every fourth."""

import math
from typing import Any

from msgspec import Struct, convert, structs

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture, DeltaNet, LayerKind, Size, Vision
from ovserve.graphs.families.config import DecoderConfig
from ovserve.graphs.families.experts import with_experts

_IMAGE_TOKEN = 248056  # as transformers assumes


class _Config(DecoderConfig, kw_only=True):
    layer_types: tuple[LayerKind, ...]
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    partial_rotary_factor: float = 0.25
    mtp_num_hidden_layers: int = 0


class _VisionConfig(Struct):
    depth: Size
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    patch_size: Size
    temporal_patch_size: Size
    spatial_merge_size: Size
    num_position_embeddings: Size


def read(config: dict[str, Any]) -> Architecture:
    text = convert(config.get("text_config", config), _Config)
    if text.linear_num_value_heads % text.linear_num_key_heads:
        raise ModelError("config.json gives DeltaNet value heads that its key heads don't divide.")
    plain = text.architecture(normalised=True, gated=True)
    # The pairs take the three axes in turn, until rows and columns have had their share.
    shares = (text.rope_parameters or text.rope_scaling or {}).get("mrope_section", (11, 11, 10))
    axes = tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(len(plain.attention.frequencies)))
    return structs.replace(
        plain,
        attention=structs.replace(plain.attention, axes=axes),
        vision=_read_vision(config) if config.get("vision_config") else None,
        layers=text.layer_types,
        tied=bool(config.get("tie_word_embeddings") or text.tie_word_embeddings),
        delta_net=DeltaNet(
            text.linear_num_key_heads,
            text.linear_num_value_heads,
            text.linear_key_head_dim,
            text.linear_value_head_dim,
            text.linear_conv_kernel_dim,
        ),
        has_mtp=text.mtp_num_hidden_layers > 0,
        zero_centred_norms=True,
    )


def _read_vision(config: dict[str, Any]) -> Vision:
    *sizes, positions = structs.astuple(convert(config["vision_config"], _VisionConfig))
    placeholder = convert(config.get("image_token_id", _IMAGE_TOKEN), int)
    return Vision(*sizes, math.isqrt(positions), placeholder)  # type: ignore[call-arg]


def read_moe(config: dict[str, Any]) -> Architecture:
    return with_experts(read(config), config.get("text_config", config) | {"norm_topk_prob": True})
