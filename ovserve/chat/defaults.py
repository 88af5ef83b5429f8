"""The sampling settings of a model that names none of its own."""

from collections.abc import Mapping
from typing import Any

Defaults = Mapping[str, int | float]

# Drawing from the whole vocabulary makes a small model ramble.
_ANY_FAMILY = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# From Qwen3.5's model cards. Without the penalty, its thinking tends to loop.
_QWEN3_5_THINKING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
_QWEN3_5_DIRECT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
_SMALL_QWEN3_5_DIRECT = {"temperature": 1.0, "top_k": 20, "top_p": 1.0, "presence_penalty": 2.0}
_SMALL_WIDTHS = (1024, 2048)  # of the 0.8B and the 2B


def family_sampling(config: Mapping[str, Any], *, thinking: bool) -> Defaults:
    if not (family := str(config.get("model_type"))).startswith("qwen3_5"):
        return _ANY_FAMILY
    if thinking:
        return _QWEN3_5_THINKING
    small = "moe" not in family and config.get("text_config", config).get("hidden_size") in _SMALL_WIDTHS
    return _SMALL_QWEN3_5_DIRECT if small else _QWEN3_5_DIRECT
