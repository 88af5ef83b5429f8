"""The context that a server promises for a model: a round one, which it can give at every load."""

from contextlib import suppress
from dataclasses import replace

from ovserve.common.config import EngineConfig
from ovserve.errors import ModelError
from ovserve.placement.cache_sizes import WORKING_CONTEXT
from ovserve.placement.gpus import Gpu
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import ModelSize

# Among other models, one is planned for this much of the memory that its weights leave, so that a second fits too.
_RAM_SHARE, _CARD_SHARE = 1 / 3, 1 / 4


def steady_context(size: ModelSize, config: EngineConfig, ram: int, gpu: Gpu | None) -> int:
    """`ram` is all that the server's models have. What they hold now doesn't count, as they can be unloaded."""
    planner = Planner.here(size, config, ram, gpu)
    context = (plan := planner.plan()).context_length
    if context == config.context_within(size.model.context):
        return context
    if config.shares_memory and context > WORKING_CONTEXT:
        host, *card = replace(planner, granted=1).plan().memories
        weights = min(ram, host.loaded + host.mapped + host.vision + host.grammars)
        planner.ram, context = max(host.peak, int(weights + (ram - weights) * _RAM_SHARE)), WORKING_CONTEXT
        planner.granted = sum(int(gpu.total + (gpu.available - gpu.total) * _CARD_SHARE) for gpu in card)
        with suppress(ModelError):
            context = min(plan.context_length, max(context, planner.plan().context_length))
    return context if context == size.model.context else rounded(context)


def rounded(tokens: int) -> int:
    """Down to four steps in each doubling, so that a little more or less free memory gives the same."""
    dropped = max(0, tokens.bit_length() - 3)
    return tokens >> dropped << dropped
