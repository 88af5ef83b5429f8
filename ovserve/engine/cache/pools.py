"""KV blocks and state slots, with reference counts, under one budget of bytes."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping

from ovserve.graphs.batch import ZERO_SLOT, Capacity, PoolSize

BlockCounts = Mapping[int, int]  # by window


class Pool:
    """Hands out numbers whose memory is touched already, if there are any, and the lowest first."""

    def __init__(self, size: PoolSize, first: int = 0) -> None:
        self.ref_counts: Counter[int] = Counter()
        self.each, self._unused = size.each, range(first, size.count)
        self.size = len(self._unused)
        self._returned: list[int] = []
        self._released: list[int] = []

    @property
    def used(self) -> int:
        return len(self.ref_counts)

    @property
    def touched(self) -> int:
        return len(self.ref_counts) + len(self._returned)

    def allocate(self) -> int:
        if self._returned or self._released:
            number = heapq.heappop(self._returned or self._released)
        else:
            number, self._unused = self._unused[0], self._unused[1:]
        self.ref_counts[number] = 1
        return number

    def share(self, numbers: Iterable[int]) -> None:
        self.ref_counts.update(numbers)

    def free(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.ref_counts[number] -= 1
            if not self.ref_counts[number]:
                del self.ref_counts[number]
                heapq.heappush(self._returned, number)

    def release(self, count: int) -> list[int]:
        """Up to `count` free numbers, whose memory the caller gives back."""
        numbers = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        for number in numbers:
            heapq.heappush(self._released, number)
        return numbers


class Pools:
    def __init__(self, capacity: Capacity) -> None:
        self.blocks = {window: Pool(size) for window, size in capacity.blocks.items()}
        self.slots = Pool(capacity.slots, ZERO_SLOT + 1)
        self._budget, self._all = capacity.budget, [*self.blocks.values(), self.slots]

    @property
    def references(self) -> int:
        return sum(pool.ref_counts.total() for pool in self._all)

    @property
    def touched_bytes(self) -> int:
        return sum(pool.touched * pool.each for pool in self._all)

    def has_room(self, blocks: BlockCounts, slots: int) -> bool:
        """For this many more."""
        totals = {window: pool.used + blocks.get(window, 0) for window, pool in self.blocks.items()}
        return self.can_hold(totals, self.slots.used + slots)

    def can_hold(self, blocks: BlockCounts, slots: int) -> bool:
        """This many in all."""
        counts = [*((self.blocks[window], count) for window, count in blocks.items()), (self.slots, slots)]
        return all(n <= pool.size for pool, n in counts) and sum(n * pool.each for pool, n in counts) <= self._budget

    def trim(self) -> tuple[dict[int, list[int]], list[int]]:
        """The free blocks and slots whose memory must go, because another pool has taken their share."""
        if self.touched_bytes <= self._budget:
            return {}, []
        return {window: self._trim(pool) for window, pool in self.blocks.items()}, self._trim(self.slots)

    def _trim(self, pool: Pool) -> list[int]:
        excess = self.touched_bytes - self._budget
        return pool.release(-(-excess // pool.each)) if pool.each and excess > 0 else []
