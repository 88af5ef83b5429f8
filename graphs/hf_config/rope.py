"""RoPE's frequencies under each kind of context scaling."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from ovserve.errors import ModelError
from ovserve.graphs.specs import Rope


class _Rope(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    partial_rotary_factor: float = 1.0
    rope_type: str | None = None
    type: str = "default"  # the older name
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True


def read_rope(settings: dict[str, Any], head_size: int, context: int) -> tuple[Rope, int]:
    """It also gives the longest context, which scaling may extend."""
    rope = msgspec.convert(settings, _Rope)
    pairs = int(head_size * rope.partial_rotary_factor) // 2
    frequencies = rope.rope_theta ** -(np.arange(pairs) / pairs)
    trained, gain = rope.original_max_position_embeddings or context, 1.0

    # Each kind says how much of each frequency is kept; the rest is slowed by `factor`.
    match rope.rope_type or rope.type:
        case "default":
            kept = np.ones(pairs)
        case "linear":
            kept = np.zeros(pairs)
        case "llama3":
            turns = trained * frequencies / math.tau
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            fast, slow = (
                pairs * math.log(trained / (turns * math.tau), rope.rope_theta)
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
            kept = 1 - (np.arange(pairs) - fast) / max(slow - fast, 1e-3)
            gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
            context = max(context, int(trained * rope.factor))
        case other:
            raise ModelError(f"RoPE scaling of type '{other}' is not supported.")
    kept = kept.clip(0, 1)
    return Rope(tuple((frequencies * (kept + (1 - kept) / rope.factor)).tolist()), gain), context
