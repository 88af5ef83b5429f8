"""Divides the memory that the weights leave among KV blocks and state slots."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from ovserve.common.config import EngineConfig
from ovserve.engine.cache.pools import BlockCounts
from ovserve.graphs.batch import BLOCK_TOKENS, PARTITION_TOKENS, Capacity, PoolSize, blocks_for, blocks_held
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.footprint import Footprint, keys_bytes, state_bytes
from ovserve.placement.sizes import ModelSize, StageSize

SHORTEST_CONTEXT, WORKING_CONTEXT = 512, 32_768
# Caches that are allocated whole get no more than this beyond one client's context.
_PREALLOCATED_BYTES = 2 << 30
# Past the working context, this many states and sliding windows come before more context: for a few clients.
_FEW_CLIENTS = 6
# The most that the prefix cache may add to what the clients need: snapshots of state, and whole contexts.
_SNAPSHOT_SLOTS, _CACHED_CONTEXTS = 128, 8
_DRAFT_SLOTS = 16


@dataclass(frozen=True)
class Demand:
    """What a config wants of a model's caches."""

    size: ModelSize
    config: EngineConfig
    step_tokens: int

    @property
    def longest_context(self) -> int:
        return self._asked_or(self.size.model.context)

    @property
    def wanted_context(self) -> int:
        return self._asked_or(WORKING_CONTEXT)

    @property
    def least_context(self) -> int:
        return self._asked_or(SHORTEST_CONTEXT)

    @property
    def sequences(self) -> int:
        return min(self.config.max_sequences, self.step_tokens)

    @property
    def spare_slots(self) -> int:
        return _SNAPSHOT_SLOTS if self.config.prefix_cache else _DRAFT_SLOTS * self.config.speculation

    def blocks(self, tokens: int, clients: int = 1) -> dict[int, int]:
        """For this many tokens, of which a sliding window needs no more than it has for each of the clients."""
        longest = self.longest_context
        return {
            window: min(blocks_for(tokens), clients * blocks_held(window, longest, self.step_tokens))
            if window
            else blocks_for(tokens)
            for window in self.size.windows
        }

    def most_blocks(self, sequences: int) -> dict[int, int]:
        contexts = sequences + _CACHED_CONTEXTS * self.config.prefix_cache
        return {window: contexts * count for window, count in self.blocks(self.longest_context).items()}

    def least(self, footprint: Footprint) -> int:
        return footprint.caches_and_scratch(self.blocks(self.least_context), 1)

    def working(self, footprint: Footprint) -> int:
        """The default context, and a few clients."""
        clients = min(_FEW_CLIENTS, self.config.max_sequences + self.spare_slots)
        return footprint.caches_and_scratch(self.blocks(self.wanted_context, clients), clients)

    def context_of(self, capacity: Capacity) -> int:
        return _largest(0, self.longest_context, capacity.holds)

    def cache_tokens(self, capacity: Capacity) -> int:
        """How many the clients share, in the layers that see the furthest."""
        counts = (pool.count * BLOCK_TOKENS for pool in capacity.blocks.values())
        return max(counts, default=capacity.sequences * self.longest_context)

    def _asked_or(self, tokens: int) -> int:
        longest = self.size.model.context
        return self.config.context_within(longest) or min(longest, tokens)


def on_demand(demand: Demand, caches: Footprint, room: int) -> Capacity:
    """Blocks and slots draw on the same bytes as they are needed, so one client's context may take them all."""
    least = demand.blocks(min(demand.least_context, SHORTEST_CONTEXT))
    spare = max(room, demand.least(caches)) - caches.caches(least, 1)
    sequences, snapshots = demand.sequences, 0
    if caches.slot:
        sequences = min(sequences, 1 + spare // 2 // caches.slot)
        snapshots = min(demand.spare_slots, spare // caches.slot - sequences + 1)
    most = demand.most_blocks(sequences)
    blocks = {window: min(most[window], least[window] + spare // size) for window, size in caches.block.items()}
    capacity = _capacity(demand, caches, sequences, blocks, sequences + snapshots)
    return replace(capacity, budget=min(capacity.budget, caches.caches(least, 0) + spare))


@dataclass(frozen=True)
class Preallocated:
    """For a device that allocates its caches whole. The working context comes first, then slots, then more context."""

    demand: Demand
    device: GpuDevice
    stages: list[StageSize]  # those on the device
    in_ram: Footprint
    on_device: Footprint

    def capacity(self, ram_room: int, granted: int) -> Capacity:
        demand, whole, budgets = self.demand, self._whole, self._budgets(ram_room, granted)
        sequences = slots = demand.sequences
        if whole.slot:
            slots = self._slots(budgets)
            sequences = min(sequences, slots - min(slots // 3, demand.spare_slots))
        capacity = _capacity(demand, whole, sequences, self._blocks(budgets, sequences, slots), slots)
        return self._with_scratch(capacity) if self.on_device.attention else capacity

    @property
    def _whole(self) -> Footprint:
        return self.in_ram if self.device.hardware.shares_ram else self.in_ram + self.on_device

    def _budgets(self, ram_room: int, granted: int) -> list[tuple[Footprint, int]]:
        demand, own, limit = self.demand, self.on_device, self.demand.config.cache_limit
        # A card's memory has no other use, but an integrated GPU's is the system's.
        context = demand.wanted_context if self.device.hardware.shares_ram else demand.longest_context
        wanted = sys.maxsize if limit else own.caches_and_scratch(demand.blocks(context), 1) + _PREALLOCATED_BYTES
        wanted = max(min(wanted, (granted or sys.maxsize) - own.fixed), demand.working(own))
        budgets = [(self.in_ram, ram_room), (own, min(self.device.usable_memory - own.fixed, wanted))]
        return budgets + ([(replace(self._whole, attention=0), limit)] if limit else [])

    def _blocks(self, budgets: list[tuple[Footprint, int]], sequences: int, slots: int) -> dict[int, int]:
        demand, most = self.demand, self.demand.most_blocks(sequences)
        for spec in (spec for stage in self.stages for spec in stage.attentions):
            most[spec.window] = min(most[spec.window], self.device.hardware.max_buffer // keys_bytes(spec, self.device))

        def counts(tokens: int, clients: int) -> dict[int, int]:
            return {window: min(count, most[window]) for window, count in demand.blocks(tokens, clients).items()}

        def fits(tokens: int, clients: int) -> bool:
            return all(each.caches_and_scratch(counts(tokens, clients), slots) <= size for each, size in budgets)

        least, contexts = demand.least_context, sequences + _CACHED_CONTEXTS
        clients = _largest(1, _FEW_CLIENTS, lambda clients: fits(least, clients))
        tokens = _largest(least, contexts * (demand.longest_context + BLOCK_TOKENS), lambda n: fits(n, clients))
        found = counts(tokens, _largest(clients, contexts, lambda clients: fits(tokens, clients)))
        return {window: max(count, demand.blocks(least)[window]) for window, count in found.items()}

    def _slots(self, budgets: list[tuple[Footprint, int]]) -> int:
        demand, each_slot = self.demand, self._whole.slot

        def beside(context: int) -> int:
            blocks = demand.blocks(context)
            return min((size - each.caches_and_scratch(blocks, 0)) // each.slot for each, size in budgets if each.slot)

        alone = _capacity(demand, self._whole, 1, self._blocks(budgets, demand.sequences, 1), 1)
        reserved = min(demand.wanted_context, demand.context_of(alone))
        half = beside(min(reserved, WORKING_CONTEXT)) // 2
        half = half if demand.config.cache_limit else min(half, _PREALLOCATED_BYTES // each_slot)
        states = (state_bytes(spec, self.device) for stage in self.stages for spec in stage.delta_nets)
        in_a_buffer = [self.device.hardware.max_buffer // size - 1 for size in states]
        most = min(beside(reserved), max(_FEW_CLIENTS, half), demand.sequences + demand.spare_slots, *in_a_buffer)
        return max(1, most)

    def _with_scratch(self, capacity: Capacity) -> Capacity:
        device, cache_tokens = self.device, self.demand.cache_tokens(capacity)
        each = math.ceil(capacity.attended(self.demand.context_of(capacity)) / PARTITION_TOKENS)
        partitions = min(
            max(each, device.tokens_at_longest * cache_tokens // PARTITION_TOKENS),
            (capacity.step_tokens if device.prefill_partitioned else capacity.sequences) * each,
            device.hardware.max_buffer // max(map(device.partition_bytes, self.stages)),
        )
        return replace(capacity, partitions=partitions, prefill_partitioned=device.prefill_partitioned)


def _capacity(demand: Demand, caches: Footprint, sequences: int, blocks: BlockCounts, slots: int) -> Capacity:
    pools = {window: PoolSize(blocks[window], size) for window, size in sorted(caches.block.items())}
    budget = caches.caches(blocks, slots) - caches.slot
    return Capacity(demand.step_tokens, sequences, pools, PoolSize(slots + 1, caches.slot), budget)


def _largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `high` for which it holds, or else `low`."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not holds(number))
