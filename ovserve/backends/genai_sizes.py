"""The context and the cache of a model on openvino-genai, such that the cache holds one whole context."""

import math
from typing import Any, NamedTuple

from ovserve.common.config import EngineConfig
from ovserve.common.manifest import CONFIG, EXPORTED_LANGUAGE_MODEL, EXPORTED_MODEL
from ovserve.converters.source import Source
from ovserve.converters.text_settings import UNSTATED_CONTEXT, read_context_length
from ovserve.placement.contexts import rounded
from ovserve.placement.gpus import Gpu

# Left to itself, its cache grows without limit.
_USUAL_MOST = 4 << 30
# On the CPU a value has 8 bits, and each head of each token a scale and a zero point.
_QUANTISED_EXTRA_BYTES = 8
# The rest is for a part-filled block, and for recurrent state.
_USABLE_SHARE = 0.9


class GenaiSizes(NamedTuple):
    context_length: int
    cache_gib: int


def genai_sizes(export: Source, settings: EngineConfig, ram: int, gpu: Gpu | None) -> GenaiSizes:
    config = export.read_json(CONFIG)
    weights = sum(export.size(name.replace(".xml", ".bin")) or 0 for name in (EXPORTED_MODEL, EXPORTED_LANGUAGE_MODEL))
    spare = (gpu.memory if gpu else ram) - 2 * weights
    usual_gib = max(1, (settings.cache_limit or min(spare // 4, _USUAL_MOST)) >> 30)
    token = _token_bytes(config, 4 if settings.exact else 2 if gpu else 1) / _USABLE_SHARE
    asked = settings.context_within(stated := read_context_length(config))
    context = asked or stated or UNSTATED_CONTEXT
    demanded = asked and (not settings.context_ceiling or asked * token <= spare)
    if not demanded and context * token > usual_gib << 30:
        context = rounded(int((usual_gib << 30) / token))
    return GenaiSizes(context, max(usual_gib, math.ceil(context * token / 2**30)))


def _token_bytes(config: dict[str, Any], value_bytes: int) -> int:
    """Its keys and values in all layers, or 0 if the config has names that aren't known."""
    config = config | (config.get("text_config") or {})

    def first(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    heads = first("num_attention_heads", "n_head", "n_heads")
    size = first("head_dim") or first("hidden_size", "n_embd", "d_model") // max(1, heads)
    key_heads = 1 if config.get("multi_query") else first("num_key_value_heads", "num_kv_heads") or heads
    kinds = config.get("layer_types") or []
    layers = sum(kind in ("full_attention", "sliding_attention", "attention") for kind in kinds)
    layers = layers or first("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    return 2 * layers * key_heads * (size * value_bytes + _QUANTISED_EXTRA_BYTES * (value_bytes == 1))
