"""What some stages ask of one memory."""

from collections import Counter
from dataclasses import dataclass, field

from ovserve.engine.cache.pools import BlockCounts
from ovserve.graphs.batch import BLOCK_TOKENS
from ovserve.graphs.specs import Attention, DeltaNet
from ovserve.placement.devices.device import Device
from ovserve.placement.sizes import StageSize


@dataclass(frozen=True)
class Footprint:
    fixed: int = 0
    mapped: int = 0
    block: Counter[int] = field(default_factory=Counter)  # by window, for each KV block, over all its layers
    slot: int = 0
    attention: int = 0  # the scratch that each block of the longest table brings with it

    @classmethod
    def of(cls, stage: StageSize, device: Device, scratch: int = 0, attention: int = 0) -> "Footprint":
        held, mapped = device.weights(stage)
        block = Counter[int]()
        for spec in stage.attentions:
            block[spec.window] += 2 * keys_bytes(spec, device)
        slot = sum(state_bytes(spec, device) for spec in stage.delta_nets)
        return cls(held + scratch, mapped, block, slot, attention)

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.fixed + other.fixed,
            self.mapped + other.mapped,
            self.block + other.block,
            self.slot + other.slot,
            self.attention + other.attention,
        )

    def caches(self, blocks: BlockCounts, slots: int) -> int:
        """There is one more slot than that: the zeros that sequences start from."""
        return sum(size * blocks[window] for window, size in self.block.items()) + (slots + 1) * self.slot

    def caches_and_scratch(self, blocks: BlockCounts, slots: int) -> int:
        return self.caches(blocks, slots) + max(blocks.values(), default=0) * self.attention


def keys_bytes(spec: Attention, device: Device) -> int:
    """One block of one layer. Its values take as much again."""
    return BLOCK_TOKENS * spec.kv_width * device.kv_type.itemsize


def state_bytes(spec: DeltaNet, device: Device) -> int:
    """One slot of one layer."""
    return (spec.value_width * spec.key_size + spec.taps * spec.channels) * device.float_type.itemsize
