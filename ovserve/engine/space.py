"""KV blocks and rows of recurrent state, counted by their holders, under one budget of bytes."""

import heapq
from collections import Counter
from collections.abc import Iterable

from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity


class Pool:
    """Hands out numbers whose memory is touched already, if there are any, and the lowest first."""

    def __init__(self, numbers: range) -> None:
        self.holders: Counter[int] = Counter()
        self._size, self._unused = len(numbers), numbers
        self._returned: list[int] = []
        self._released: list[int] = []

    def __len__(self) -> int:
        """How many are free."""
        return self._size - len(self.holders)

    @property
    def touched(self) -> int:
        return len(self.holders) + len(self._returned)

    def take(self) -> int:
        if self._returned or self._released:
            number = heapq.heappop(self._returned or self._released)
        else:
            number, self._unused = self._unused[0], self._unused[1:]
        self.holders[number] = 1
        return number

    def hold(self, numbers: Iterable[int]) -> None:
        self.holders.update(numbers)

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] -= 1
            if not self.holders[number]:
                del self.holders[number]
                heapq.heappush(self._returned, number)

    def release(self, count: int) -> list[int]:
        """Up to `count` free numbers, whose memory the caller gives back."""
        numbers = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        for number in numbers:
            heapq.heappush(self._released, number)
        return numbers


class Space:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.blocks, self.rows = Pool(range(capacity.blocks)), Pool(range(ZERO_ROW + 1, capacity.rows))

    def has_room(self, blocks: int, rows: int) -> bool:
        return self.can_hold(len(self.blocks.holders) + blocks, len(self.rows.holders) + rows)

    def can_hold(self, blocks: int, rows: int) -> bool:
        return blocks <= self.capacity.blocks and rows < self.capacity.rows and self._excess(blocks, rows) <= 0

    def trim(self) -> tuple[list[int], list[int]]:
        """The free blocks and rows whose memory must go, because the other kind has taken its share."""
        capacity, released = self.capacity, list[list[int]]()
        for pool, size in ((self.blocks, capacity.block_bytes), (self.rows, capacity.row_bytes)):
            excess = self._excess(self.blocks.touched, self.rows.touched)
            released.append(pool.release(-(-excess // size)) if size and excess > 0 else [])
        return released[0], released[1]

    def _excess(self, blocks: int, rows: int) -> int:
        return blocks * self.capacity.block_bytes + rows * self.capacity.row_bytes - self.capacity.budget


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
