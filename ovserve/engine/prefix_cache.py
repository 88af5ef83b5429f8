"""Prefixes whose work is kept. Recurrent state can't be rewound, so it resumes only where one of them ends."""

import itertools
from dataclasses import dataclass

import numpy as np

from ovserve.engine.space import Space, blocks_for

# A lookup compares every entry with the prompt, which takes about a millisecond at this many.
_MAX_ENTRIES = 256


@dataclass(eq=False)
class Entry:
    keys: np.ndarray  # one for each token, compared in full, so there is no hash to collide
    salt: str
    blocks: list[int]  # the rest of the last one may be filled by the sequence that made it
    rows: tuple[int, ...]  # the state after its last token, if the model has any
    rank: tuple[bool, int]  # the lowest is evicted first


@dataclass(frozen=True)
class Match:
    entry: Entry | None = None
    length: int = 0  # how many tokens it spares
    shared: int = 0  # the longest prefix that the prompt has in common with any entry
    nearest: Entry | None = None  # the entry that has it


class PrefixCache:
    def __init__(self, space: Space, *, recurrent: bool) -> None:
        self.entries: list[Entry] = []
        self._space, self._recurrent, self._clock = space, recurrent, itertools.count()

    def find(self, keys: np.ndarray, salt: str, boundaries: tuple[int, ...]) -> Match:
        """Entries that end at the prompt's boundaries count as used, since a later turn will go back to them."""
        best, length, shared, nearest = None, 0, 0, None
        for entry in self.entries:
            common = common_length(entry.keys, keys) if entry.salt == salt else 0
            whole = common == len(entry.keys)
            if common > shared:
                shared, nearest = common, entry
            if whole and common in boundaries:
                self.touch(entry)
            if common > length and (whole or not self._recurrent):
                best, length = entry, common
        return Match(best, length, shared, nearest)

    def touch(self, entry: Entry) -> None:
        entry.rank = True, next(self._clock)

    def has(self, keys: np.ndarray, salt: str) -> bool:
        fitting = (e for e in self.entries if e.salt == salt and (len(e.keys) == len(keys) or not self._recurrent))
        return any(common_length(entry.keys, keys) == len(keys) for entry in fitting)

    def add(self, keys: np.ndarray, salt: str, blocks: list[int], rows: tuple[int, ...], *, wanted: bool) -> None:
        """One that isn't known to be `wanted` is among the first to go, until it is used."""
        entry = Entry(keys, salt, blocks[: blocks_for(len(keys))], rows, (wanted, next(self._clock)))
        self._space.blocks.hold(entry.blocks)
        self._space.rows.hold(rows)
        if not self._recurrent:  # the new one serves all that its own prefixes did
            for older in [e for e in self.entries if e.salt == salt and common_length(e.keys, keys) == len(e.keys)]:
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
        self._space.blocks.drop(entry.blocks)
        self._space.rows.drop(entry.rows)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
