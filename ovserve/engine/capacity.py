"""Sizes the caches from the memory at hand."""

import math

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.batch import BLOCK_TOKENS, Capacity
from ovserve.settings import Settings, format_size

STEP_TOKENS = 256
# The rest is left to activations, the process itself and its neighbours.
_CACHE_SHARE = 0.75
_SHORTEST_CONTEXT = 512


def plan_capacity(model: Architecture, settings: Settings, memory: int, weights: int) -> tuple[Capacity, int]:
    """The capacity and the context length. It is an upper bound: pages are touched only as they are used."""
    block, row = _block_bytes(model, settings.exact), _row_bytes(model)
    context = settings.context_length or model.context
    if context > model.context:
        raise ModelError(f"The context length {context} is more than the model's {model.context}.")
    blocks_each = math.ceil(context / BLOCK_TOKENS)

    # One sequence must fit, with the row of zeros that it starts from.
    least_context = settings.context_length or min(context, _SHORTEST_CONTEXT)
    least = math.ceil(least_context / BLOCK_TOKENS) * block + 2 * row
    budget = int((memory - weights) * _CACHE_SHARE)
    if budget < least:
        needed = format_size(weights + least / _CACHE_SHARE)
        raise ModelError(
            f"The model needs {needed} with a context of {least_context} tokens, and has {format_size(memory)}."
        )

    # Recurrent state may take half of what is left.
    sequences = min(settings.max_sequences, 1 + (budget - least) // 2 // row) if row else settings.max_sequences
    blocks = min(sequences * blocks_each, (budget - (sequences + 1) * row) // max(block, 1))
    capacity = Capacity(STEP_TOKENS + sequences, sequences, blocks, rows=sequences + 1)
    return capacity, min(context, blocks * BLOCK_TOKENS)


def _block_bytes(model: Architecture, exact: bool) -> int:
    floats = 2 * BLOCK_TOKENS * model.attention.key_heads * model.attention.size
    return model.count("full_attention") * floats * (4 if exact else 2)


def _row_bytes(model: Architecture) -> int:
    if (shape := model.delta_net) is None:
        return 0
    return model.count("linear_attention") * 4 * (shape.value_width * shape.key_size + shape.taps * shape.channels)
