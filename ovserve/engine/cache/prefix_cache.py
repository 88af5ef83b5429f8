"""Prefixes whose KV blocks and state are kept, by reference, for later prompts that start with them."""

import itertools
from dataclasses import dataclass

import numpy as np

from ovserve.engine.block_table import BlockTable
from ovserve.engine.cache.pools import Pools
from ovserve.graphs.batch import first_block

# A lookup compares every entry with the prompt, which takes about a millisecond at this many.
_MAX_ENTRIES = 256


@dataclass(eq=False)
class Entry:
    keys: np.ndarray  # one for each token, compared in full, so there is no hash to collide
    salt: str
    tables: dict[int, BlockTable]  # by window. The sequence that made it may go on to fill its last block.
    slots: tuple[int, ...]  # the recurrent state after its last token, if the model has any
    rank: tuple[bool, int]  # the lowest is evicted first

    @property
    def serves_any_prefix(self) -> bool:
        return not self.slots and not any(table.first for table in self.tables.values())

    def resumes_at(self, length: int) -> bool:
        """Recurrent state can't be rewound, and a sliding window goes back only as far as its blocks were kept."""
        if self.slots and length != len(self.keys):
            return False
        return all(table.first <= first_block(window, length) for window, table in self.tables.items())

    def supersedes(self, other: "Entry") -> bool:
        return (
            not self.slots
            and self.salt == other.salt
            and all(table.first <= other.tables[window].first for window, table in self.tables.items())
            and common_length(self.keys, other.keys) == len(other.keys)
        )


@dataclass(frozen=True)
class Match:
    entry: Entry | None = None
    length: int = 0  # how many tokens it spares
    shared: int = 0  # the longest prefix that the prompt has in common with any entry
    nearest: Entry | None = None  # the entry that has it


class PrefixCache:
    def __init__(self, pools: Pools) -> None:
        self.entries: list[Entry] = []
        self._pools, self._clock = pools, itertools.count()

    def find(self, keys: np.ndarray, salt: str, boundaries: tuple[int, ...]) -> Match:
        """Entries that end at the prompt's boundaries count as used, since a later turn will go back to them."""
        best, length, shared, nearest = None, 0, 0, None
        for entry in self.entries:
            common = common_length(entry.keys, keys) if entry.salt == salt else 0
            if common > shared:
                shared, nearest = common, entry
            if common == len(entry.keys) and common in boundaries:
                self.touch(entry)
            if common > length and entry.resumes_at(common):
                best, length = entry, common
        return Match(best, length, shared, nearest)

    def touch(self, entry: Entry) -> None:
        entry.rank = True, next(self._clock)

    def has(self, keys: np.ndarray, salt: str) -> bool:
        fitting = (entry for entry in self.entries if entry.salt == salt and entry.resumes_at(len(keys)))
        return any(common_length(entry.keys, keys) == len(keys) for entry in fitting)

    def add(
        self, keys: np.ndarray, salt: str, tables: dict[int, BlockTable], slots: tuple[int, ...], *, wanted: bool
    ) -> None:
        """One that isn't known to be `wanted` is among the first to go, until it is used."""
        kept = {window: table.cut(0, len(keys)) for window, table in tables.items()}
        entry = Entry(keys, salt, kept, slots, (wanted, next(self._clock)))
        for window, table in kept.items():
            self._pools.blocks[window].share(table.blocks)
        self._pools.slots.share(slots)
        for older in list(filter(entry.supersedes, self.entries)):
            if older.rank[0]:
                self.touch(entry)
            self._remove(older)
        if len(self.entries) == _MAX_ENTRIES:
            self.evict()
        self.entries.append(entry)

    def evict(self) -> bool:
        if not self.entries:
            return False
        self._remove(min(self.entries, key=lambda entry: entry.rank))
        return True

    def _remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        for window, table in entry.tables.items():
            self._pools.blocks[window].free(table.blocks)
        self._pools.slots.free(entry.slots)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
