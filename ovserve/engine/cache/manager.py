"""Gives sequences the KV blocks and state slots that each layer's spec calls for, and keeps the prefix cache."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ovserve.engine.block_table import BlockTable
from ovserve.engine.cache.pools import BlockCounts, Pools
from ovserve.engine.cache.prefix_cache import Entry, Match, PrefixCache
from ovserve.engine.cache.snapshots import WORTH_SAVING, plan_snapshots
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_SLOT, Capacity, blocks_for, first_block


@dataclass(frozen=True)
class CacheOps:
    """What a device must do to its caches before a step: copy blocks, in order, and then give memory back."""

    copies: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by window: from one block to another
    released_blocks: dict[int, list[int]] = field(default_factory=dict)
    released_slots: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.copies or self.released_blocks or self.released_slots)


class CacheManager:
    """Every sequence must fit in the caches alone. Whatever needs room evicts from the prefix cache."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.capacity, self.prefix_caching = capacity, prefix_caching
        self.pools = Pools(capacity)
        self.prefixes = PrefixCache(self.pools)
        self._owners: list[Sequence] = []
        self._copies: dict[int, list[tuple[int, int]]] = {}
        self._pinned: list[int] = []  # snapshots' slots that this step reads or writes, even if they are evicted

    def lookup(self, sequence: Sequence, length: int) -> Match:
        """The longest cached prefix of its first `length` tokens."""
        if not self.prefix_caching:
            return Match()
        return self.prefixes.find(sequence.keys(length), sequence.salt, sequence.boundaries)

    def allocate(self, sequence: Sequence, match: Match, *, remote: bool = False) -> bool:
        """Starts a sequence from a cached prefix, if there is room.

        If its prefill is `remote`, its state and its sliding windows will be sent, so it takes only the blocks of
        full attention from the cache.
        """
        if remote:
            match = Match(match.nearest, match.shared // BLOCK_TOKENS * BLOCK_TOKENS)
        position = len(sequence.tokens) - 1 if remote else match.length
        slots = match.entry.slots if match.entry and not remote else ()
        tables, partial = dict[int, BlockTable](), dict[int, list[int]]()
        for window in self.pools.blocks:
            first = first_block(window, position)
            usable = match.entry and not (remote and window)
            cached = match.entry.tables[window].cut(first, match.length).blocks if match.entry and usable else []
            whole = len(cached) - bool(cached and match.length % BLOCK_TOKENS)
            tables[window], partial[window] = BlockTable(cached[:whole], first), cached[whole:]
        lacking = self._lacking(tables, position, len(sequence.tokens))
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        wanted = {window: lacking.get(window, 0) + len(self._owners) for window in tables}
        if not self._could_make_room(wanted, 1, tables, slots):
            return False

        if match.entry:
            self.prefixes.touch(match.entry)
        for window, table in tables.items():
            self.pools.blocks[window].share(table.blocks)
        self.pools.slots.share(slots)
        self._make_room(wanted, 1)
        sequence.tables, sequence.computed = tables, match.length
        self._append(sequence, lacking)
        # The block that the prefix ends in is copied, as its owner may write the rest of it.
        for window, blocks in partial.items():
            for block in blocks:
                own = tables[window].blocks[match.length // BLOCK_TOKENS - tables[window].first]
                self._copies.setdefault(window, []).append((block, own))
        sequence.slot, sequence.snapshot_slot = self.pools.slots.allocate(), next(iter(slots), None)
        self._owners.append(sequence)
        return True

    def plan_snapshots(self, sequence: Sequence, shared: int) -> None:
        sequence.snapshots = plan_snapshots(sequence, shared, self.capacity)

    def extend(self, sequence: Sequence) -> bool:
        """Frees the blocks that have left its windows, and adds those of its next step if there is room."""
        for window, table in sequence.tables.items():
            if window and (first := first_block(window, sequence.computed)) > table.first:
                self.pools.blocks[window].free(table.drop_before(first))
        if lacking := self._lacking(sequence.tables, sequence.computed, len(sequence.tokens)):
            if not self._make_room(lacking, 0):
                return False
            self._append(sequence, lacking)
        return True

    def advance(self, sequence: Sequence, count: int) -> Chunk:
        """Counts its next tokens as computed, and takes the snapshot that is due. That may shorten the chunk."""
        start, end, own = sequence.computed, sequence.computed + count, sequence.slot
        slots: tuple[int, ...] = sequence.snapshot_slot or (own if start else ZERO_SLOT), own
        if sequence.snapshot_slot:
            self._pinned.append(sequence.snapshot_slot)
        sequence.snapshot_slot, interval = None, 0
        due = [n for n in sorted(sequence.snapshots) if start < n <= end and self._is_worth_saving(sequence, n)]
        if due and not self.capacity.recurrent:  # its blocks serve every length in the chunk
            self._save(sequence, end, own, wanted=any(sequence.snapshots[n] for n in due))
        elif due and self._make_room({}, 1):
            length, slot = due[0], self.pools.slots.allocate()
            self._save(sequence, length, slot, wanted=sequence.snapshots[length])
            # A step saves at each multiple of its interval, and one state is all that there is a slot for.
            if length < end <= 2 * length and len(due) == 1:
                slots, interval = (slots[0], slot, own), length
                self._pinned.append(slot)
            else:
                slots, end, sequence.snapshot_slot = (slots[0], slot), length, slot
        sequence.computed = end
        return Chunk(sequence, start, end - start, slots, interval)

    def reserve(self, sequence: Sequence, tokens: int, slots: int) -> tuple[int, ...] | None:
        """Blocks for a length of `tokens`, and spare slots for the caller to free. It gets all of them or nothing."""
        lacking = self._lacking(sequence.tables, tokens, tokens)
        if not self._could_make_room(lacking, slots):
            return None
        self._make_room(lacking, slots)
        self._append(sequence, lacking)
        return tuple(self.pools.slots.allocate() for _ in range(slots))

    def skip_to(self, sequence: Sequence, length: int) -> int:
        """For a caller that fills the caches itself. Gives the slot that the state must be written to."""
        sequence.computed, recurrent = length, self.capacity.recurrent
        if self._is_worth_saving(sequence, length) and self._make_room({}, recurrent):
            sequence.snapshot_slot = self.pools.slots.allocate() if recurrent else None
            self._save(sequence, length, sequence.state_slot, wanted=False)
        return sequence.state_slot

    def free(self, sequence: Sequence, *, keep: bool) -> None:
        """With `keep`, what it has computed goes into the prefix cache, for the next turn or for a retry."""
        if keep and sequence.snapshot_slot is None and self._is_worth_saving(sequence, sequence.computed):
            self._save(sequence, sequence.computed, sequence.slot, wanted=True)
        self._owners.remove(sequence)
        for window, table in sequence.tables.items():
            self.pools.blocks[window].free(table.blocks)
        self.pools.slots.free(sequence.slots)
        sequence.computed, sequence.tables, sequence.slot, sequence.snapshot_slot = 0, {}, ZERO_SLOT, None

    def commit(self) -> CacheOps:
        """Ends the planning of a step."""
        ops = CacheOps(self._copies, *self.pools.trim())
        self.pools.slots.free(self._pinned)
        self._copies, self._pinned = {}, []
        return ops

    def usage(self) -> float:
        """The share that sequences hold of the fullest pool of blocks. Other threads may ask."""
        held = self._held_blocks([owner.tables for owner in list(self._owners)])
        return max((len(held[window]) / max(1, pool.size) for window, pool in self.pools.blocks.items()), default=0)

    def leaks(self) -> int:
        """References that no sequence or cached prefix accounts for. There are none between steps."""
        owners: list[Sequence | Entry] = [*self._owners, *self.prefixes.entries]
        owned = sum(len(each.slots) + sum(len(table.blocks) for table in each.tables.values()) for each in owners)
        return self.pools.references - owned

    def _lacking(self, tables: Mapping[int, BlockTable], position: int, length: int) -> dict[int, int]:
        """Full attention takes a whole prompt's blocks at once. A window takes those of one step."""
        lacking = {}
        for window, table in tables.items():
            count = blocks_for(min(length, position + self.capacity.step_tokens) if window else length) - table.end
            if count > 0:
                lacking[window] = count
        return lacking

    def _append(self, sequence: Sequence, counts: BlockCounts) -> None:
        for window, count in counts.items():
            sequence.tables[window].blocks += [self.pools.blocks[window].allocate() for _ in range(count)]

    def _could_make_room(
        self, blocks: BlockCounts, slots: int, kept: Mapping[int, BlockTable] = {}, kept_slots: Iterable[int] = ()
    ) -> bool:
        """The prefix cache isn't emptied for what would not fit even so. What is `kept` of it is about to be used."""
        if self.pools.has_room(blocks, slots):
            return True
        held = self._held_blocks([kept, *(owner.tables for owner in self._owners)])
        cached_slots = Counter(slot for entry in self.prefixes.entries for slot in entry.slots)
        held_slots = {*kept_slots, *(self.pools.slots.ref_counts - cached_slots)}
        totals = {window: len(numbers) + blocks.get(window, 0) for window, numbers in held.items()}
        return self.pools.can_hold(totals, len(held_slots) + slots)

    def _make_room(self, blocks: BlockCounts, slots: int) -> bool:
        while not self.pools.has_room(blocks, slots):
            if not self.prefixes.evict():
                return False
        return True

    def _held_blocks(self, owners: list[Mapping[int, BlockTable]]) -> dict[int, set[int]]:
        return {
            window: set[int]().union(*(list(tables[window].blocks) for tables in owners if tables))
            for window in self.pools.blocks
        }

    def _is_worth_saving(self, sequence: Sequence, length: int) -> bool:
        if not self.prefix_caching or length < WORTH_SAVING:
            return False
        return not self.prefixes.has(sequence.keys(length), sequence.salt)

    def _save(self, sequence: Sequence, length: int, slot: int, *, wanted: bool) -> None:
        slots = (slot,) * self.capacity.recurrent
        self.prefixes.add(sequence.keys(length), sequence.salt, sequence.tables, slots, wanted=wanted)
