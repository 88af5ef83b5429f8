"""Each family reads its `config.json` into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.families import plain_attention, qwen3_5

_FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "qwen3_5": qwen3_5.read,
    "qwen3_5_text": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read_moe,
    "qwen3_5_moe_text": qwen3_5.read_moe,
    "qwen3_moe": plain_attention.read_qwen3_moe,
    "qwen3": plain_attention.read_qwen3,
    "qwen2": plain_attention.read_qwen2,
    "llama": plain_attention.read_llama,
}


def has_graph(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in _FAMILIES


def read_architecture(config: dict[str, Any]) -> Architecture:
    model_type = str(config.get("model_type"))
    if model_type not in _FAMILIES:
        raise ModelError(
            f"The model type '{model_type}' has no graph in ovserve; the types that do are {', '.join(_FAMILIES)}."
        )
    try:
        return _FAMILIES[model_type](config)
    except (ValueError, ArithmeticError, LookupError, TypeError) as error:  # a type that is wrong, or an absurd size
        raise ModelError(f"config.json is not valid: {error}.") from error
