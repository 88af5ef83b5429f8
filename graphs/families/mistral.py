"""Mistral and Ministral: Llama's block, with a sliding window."""

from typing import Any, Literal, Self

from msgspec import convert

from ovserve.graphs.families.llama import Llama
from ovserve.graphs.hf_config.decoder import DecoderConfig, Size
from ovserve.graphs.specs import Layer


class _Config(DecoderConfig, kw_only=True):
    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None


class Mistral(Llama):
    # The exports that users have stored run on openvino-genai, and an old one may be in a pattern that we refuse.
    adopts_exports = False

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        sizes = convert(config, _Config)
        kinds = sizes.layer_types or ["sliding_attention"] * sizes.num_hidden_layers
        windows = [sizes.sliding_window if kind == "sliding_attention" else None for kind in kinds]
        return sizes.build(cls, [Layer(sizes.attention(window), sizes.mlp()) for window in windows])
