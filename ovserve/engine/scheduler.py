"""Decides which tokens each step computes, who holds which blocks and rows, and what is kept. It sees no tensors."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ovserve.engine.fairness import admit, greediest, turn_end, victim_for
from ovserve.engine.prefix_cache import Match, PrefixCache, common_length
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.space import Space, blocks_for
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_ROW, Capacity

# While others are decoding, prompts advance in chunks this small, which bounds the gap between their tokens.
PROMPT_TOKENS_BESIDE_STREAMS = 64
# Fewer tokens than this are computed sooner than a state is saved; or than another sequence is waited for.
_WORTH_SAVING, _WORTH_SHARING = 16, 32
_LEAST_SCORED = 16
# Looking compares a prompt with the whole prefix cache, and little changes until a sequence leaves.
_STEPS_BETWEEN_LOOKS = 32
_SHORTEST_INTERVAL, _MOST_INTERVALS = 1024, 8


@dataclass(frozen=True)
class Step:
    """The caches are changed in this order, and then the chunks are computed."""

    copies: list[tuple[int, int]]  # from one block to another
    released: tuple[list[int], list[int]]  # blocks and rows whose memory is given back
    chunks: list[Chunk]


class Scheduler:
    """Every sequence must fit in the cache alone."""

    def __init__(self, capacity: Capacity, *, caching: bool, local_tokens: int | None = None) -> None:
        """A prompt that has more than `local_tokens` to compute, or an image, is delegated."""
        self._local_tokens = local_tokens
        self._capacity, self._caching, self._recurrent = capacity, caching, capacity.row_bytes > 0
        self.space = Space(capacity)
        self.cache = PrefixCache(self.space, recurrent=self._recurrent)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._copies: list[tuple[int, int]] = []
        self._steps = 0
        self._blocked: dict[Sequence, int] = {}  # the step at which one that found no room looks again

    def add(self, sequence: Sequence) -> None:
        sequence.waiting_since = self._steps
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its state is kept, for the next turn or for a retry."""
        if sequence in self.running:
            has_state = sequence.saved_row is None and not sequence.delegated
            if has_state and self._is_worth_saving(sequence, sequence.computed):
                self._save(sequence, sequence.computed, sequence.row, wanted=True)
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, plan_drafts: Callable[[list[Sequence]], dict[Sequence, int]] | None = None) -> Step:
        """The next step. It counts as computed from here on, but one that has drafts must then be settled."""
        self._steps += 1
        self._grow()
        self._admit()
        most_decoding, most = self._step_limits()
        decoding = [sequence for sequence in self.running if sequence.pending == 1 and not sequence.delegated]
        # Prompts keep a quarter of a crowded step, and sequences that don't all fit in it take turns.
        most_decoding = min(most_decoding, most - most // 4 * (len(decoding) < len(self.running)))
        first = self._steps * most_decoding % len(decoding) if len(decoding) > most_decoding else 0
        counts = dict.fromkeys((decoding[first:] + decoding[:first])[:most_decoding], 1)
        budget = most - len(counts)
        counts |= self._share(min(budget, self._most_prompt_tokens(len(counts))))
        # A saved row that this step reads or writes is held to its end, even if its entry is evicted.
        in_use = [sequence.saved_row for sequence in counts if sequence.saved_row is not None]
        chunks = [self._advance(sequence, count) for sequence, count in counts.items()]
        in_use += [chunk.rows[1] for chunk in chunks if chunk.interval]
        # A step that has prompts in it has no arithmetic to spare.
        if plan_drafts and chunks and all(chunk.count == 1 and chunk.completes for chunk in chunks):
            wanted = plan_drafts(list(counts))
            for index, chunk in enumerate(chunks):
                if count := min(wanted.get(chunk.sequence, 0), budget):
                    chunks[index] = self._with_drafts(chunk, count)
                    budget -= count
        copies, self._copies, released = self._copies, [], self.space.trim()
        self.space.rows.drop(in_use)
        return Step(copies, released, chunks)

    def leaks(self) -> int:
        """Holds on blocks and rows that no sequence or entry accounts for. It is 0 between steps."""
        owned = sum(len(entry.blocks) + len(entry.rows) for entry in self.cache.entries)
        owned += sum(len(sequence.blocks) + 1 + (sequence.saved_row is not None) for sequence in self.running)
        return self.space.blocks.holders.total() + self.space.rows.holders.total() - owned

    def settle(self, chunk: Chunk, accepted: int) -> None:
        """Keeps the state after the last draft that stood. The keys of the others will be written over."""
        sequence, rows = chunk.sequence, list(chunk.rows[1:])
        sequence.computed += accepted
        if self._recurrent:
            sequence.row = rows.pop(accepted)
            self.space.rows.drop(rows)

    def receive(self, sequence: Sequence) -> int:
        """A hand-off brings a delegated sequence to its last token. Gives the row that its state must go in."""
        sequence.delegated, sequence.computed = False, len(sequence.tokens) - 1
        if self._is_worth_saving(sequence, sequence.computed) and self._make_room(0, self._recurrent):
            sequence.saved_row = self.space.rows.take() if self._recurrent else None
            self._save(sequence, sequence.computed, sequence.saved_row or sequence.row, wanted=False)
        return sequence.saved_row or sequence.row

    def _step_limits(self) -> tuple[int, int]:
        """The most sequences that may decode in this step, and the most tokens in all."""
        capacity, step = self._capacity, self._capacity.step_tokens
        if not capacity.partitions:
            return step, step
        reach = max((sequence.computed for sequence in self.running), default=0)
        most = capacity.tokens_beside(reach + 1)
        # The tokens of the step itself lengthen the context.
        most = capacity.tokens_beside(reach + most)
        return most, most if capacity.prefill_partitioned else step

    def _most_prompt_tokens(self, decoding: int) -> int:
        most = PROMPT_TOKENS_BESIDE_STREAMS if decoding else self._capacity.step_tokens
        if all(sequence.scored is None for sequence in self.running):
            return most
        # Every token of a scored prompt takes a row of logits, and the memory planned has one for each sequence.
        return min(most, max(_LEAST_SCORED, self._capacity.sequences - decoding))

    def _with_drafts(self, chunk: Chunk, count: int) -> Chunk:
        """No sequence is put out for them."""
        sequence, rows = chunk.sequence, count * self._recurrent
        blocks = max(0, blocks_for(chunk.end + count) - len(sequence.blocks))
        if chunk.rows[1] != sequence.row or not self._could_make_room(blocks, rows):
            return chunk
        self._make_room(blocks, rows)
        sequence.blocks += [self.space.blocks.take() for _ in range(blocks)]
        spare = tuple(self.space.rows.take() for _ in range(rows))
        return Chunk(sequence, chunk.start, 1 + count, chunk.rows + spare, int(self._recurrent), count)

    def _grow(self) -> None:
        """When blocks run out, a sequence gives up its own and is computed again later."""
        for sequence in list(self.running):
            while sequence.row != ZERO_ROW and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                if self._make_room(1, 0):
                    sequence.blocks.append(self.space.blocks.take())
                else:
                    self.waiting.appendleft(victim := greediest(self.running))
                    victim.waiting_since = self._steps
                    self._evict(victim)

    def _admit(self) -> None:
        queue = [sequence for sequence in self.waiting if not sequence.is_held_back]
        admit(queue, self.running, self._try_to_start, self._make_way)

    def _make_way(self, waiter: Sequence) -> bool:
        lacks_only_a_place = len(self.running) == self._capacity.sequences
        if victim := victim_for(waiter, self.running, self._steps, stays_cached=lacks_only_a_place and self._caching):
            self.remove(victim)
            self.add(victim)
        return victim is not None

    def _try_to_start(self, sequence: Sequence) -> bool:
        """False if there is no room for it. It may turn out to wait for another sequence instead."""
        if len(self.running) == self._capacity.sequences or self._steps < self._blocked.get(sequence, 0):
            return False
        # The last token is always computed, for its scores.
        reusable = len(sequence.tokens) - 1 if sequence.scored is None else sequence.scored
        keys, sequence.awaits = sequence.keys(reusable), None
        match = self.cache.find(keys, sequence.salt, sequence.boundaries) if self._caching else Match()
        delegated = self._delegates(sequence, match.length)
        # A hand-off has no state from within its prompt, so only the same prompt is worth waiting for.
        worth_waiting_for = len(keys) if delegated else match.length + _WORTH_SHARING
        shared = max(match.shared, self._follow(sequence, keys, worth_waiting_for))
        if sequence.awaits:
            return True
        if delegated:  # the state will come, so any keys and values serve
            match = Match(match.nearest, match.shared // BLOCK_TOKENS * BLOCK_TOKENS)
        start = partial(self._start, sequence, delegated=delegated)
        if started := start(match) or (not self.running and start(Match())):
            self._plan_saves(sequence, shared)
        self._blocked = {} if started else {sequence: self._steps + _STEPS_BETWEEN_LOOKS}
        return started

    def _delegates(self, sequence: Sequence, cached: int) -> bool:
        if self._local_tokens is None or sequence.scored is not None:
            return False
        has_image = any(image.end > cached for image in sequence.images)
        return has_image or len(sequence.tokens) - 1 - cached > self._local_tokens

    def _follow(self, sequence: Sequence, keys: np.ndarray, least: int) -> int:
        """The longest prefix that it shares with a running sequence. It waits for one of `least` tokens or more."""
        longest = 0
        for leader in self.running if self._caching else ():
            common = common_length(leader.keys(len(keys)), keys) if leader.salt == sequence.salt else 0
            longest = max(longest, common)
            if common >= max(least, _WORTH_SHARING, leader.computed + 1):
                planned = [n for n in leader.saves if common - _WORTH_SAVING < n <= common and n > leader.computed]
                length = max(planned, default=common)
                leader.saves[length], sequence.awaits = True, (leader, length)
                break
        return longest

    def _start(self, sequence: Sequence, match: Match, *, delegated: bool) -> bool:
        blocks = match.entry.blocks[: blocks_for(match.length)] if match.entry else []
        rows = match.entry.rows if match.entry and not delegated else ()
        whole = blocks[: match.length // BLOCK_TOKENS]
        # A spare block for each running sequence keeps a newcomer from being evicted at once.
        needed = blocks_for(len(sequence.tokens)) - len(whole)
        if not self._could_make_room(needed + len(self.running), 1, whole, rows):
            return False
        if match.entry:
            self.cache.touch(match.entry)
        self.space.blocks.hold(whole)
        self.space.rows.hold(rows)
        self._make_room(needed + len(self.running), 1)
        sequence.blocks = whole + [self.space.blocks.take() for _ in range(needed)]
        # The block that the prefix ends in is copied, as its owner may write the rest of it.
        self._copies += zip(blocks[len(whole) :], sequence.blocks[len(whole) :], strict=False)
        sequence.row, sequence.saved_row = self.space.rows.take(), next(iter(rows), None)
        sequence.computed, sequence.delegated = match.length, delegated
        sequence.turn_end = turn_end(self._steps, sequence.pending)
        if sequence.cached is None and not delegated:
            sequence.cached = match.length
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _could_make_room(
        self, blocks: int, rows: int, kept_blocks: Iterable[int] = (), kept_rows: Iterable[int] = ()
    ) -> bool:
        """The cache isn't emptied for what would not fit even so. What is `kept` of it is about to be used."""
        if self.space.has_room(blocks, rows):
            return True
        held_blocks = set(kept_blocks).union(*(sequence.blocks for sequence in self.running))
        cached_rows = Counter(row for entry in self.cache.entries for row in entry.rows)
        held_rows = {*kept_rows, *(self.space.rows.holders - cached_rows)}
        return self.space.can_hold(len(held_blocks) + blocks, len(held_rows) + rows)

    def _make_room(self, blocks: int, rows: int) -> bool:
        while not self.space.has_room(blocks, rows):
            if not self.cache.evict():
                return False
        return True

    def _plan_saves(self, sequence: Sequence, shared: int) -> None:
        length = len(sequence.tokens)
        if not self._recurrent:  # any prefix of an entry can be used
            sequence.saves = {length: True}
            return
        interval = _SHORTEST_INTERVAL * -(-length // (_SHORTEST_INTERVAL * _MOST_INTERVALS))
        sequence.saves = dict.fromkeys(range(interval, length - interval // 2, interval), False)
        sequence.saves |= dict.fromkeys(sequence.boundaries, True)
        # Where two prompts have parted, a third is likely to.
        if shared >= _WORTH_SHARING + max([sequence.computed, *(n for n in sequence.saves if n <= shared)]):
            sequence.saves[shared] = True

    def _share(self, budget: int) -> dict[Sequence, int]:
        """Shortest prompts first, so that none waits behind a long one. The oldest is sure of a quarter."""
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        counts = dict.fromkeys(prompts, 0)
        claims = [(oldest, budget // 4) for oldest in prompts[:1]]
        claims += [(sequence, budget) for sequence in sorted(prompts, key=lambda sequence: sequence.pending)]
        for sequence, most in claims:
            granted = min(most, budget, sequence.computable - counts[sequence])
            counts[sequence] += granted
            budget -= granted
        return {sequence: count for sequence, count in counts.items() if count}

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start, end, own = sequence.computed, sequence.computed + count, sequence.row
        read, sequence.saved_row = sequence.saved_row or (own if start else ZERO_ROW), None
        rows: tuple[int, ...] = read, own
        interval = 0
        due = [n for n in sorted(sequence.saves) if start < n <= end and self._is_worth_saving(sequence, n)]
        if due and not self._recurrent:
            self._save(sequence, end, own, wanted=True)
        elif due and self._make_room(0, 1):
            length, row = due[0], self.space.rows.take()
            self._save(sequence, length, row, wanted=sequence.saves[length])
            # A step saves at each multiple of its interval, and one state is all that there is a row for.
            if length < end <= 2 * length and len(due) == 1:
                rows, interval = (read, row, own), length
            else:
                rows, end, sequence.saved_row = (read, row), length, row
        sequence.computed = end
        return Chunk(sequence, start, end - start, rows, interval)

    def _is_worth_saving(self, sequence: Sequence, length: int) -> bool:
        return self._caching and length >= _WORTH_SAVING and not self.cache.has(sequence.keys(length), sequence.salt)

    def _save(self, sequence: Sequence, length: int, row: int, *, wanted: bool) -> None:
        self.cache.add(sequence.keys(length), sequence.salt, sequence.blocks, (row,) * self._recurrent, wanted=wanted)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._blocked.clear()
        self.space.blocks.drop(sequence.blocks)
        self.space.rows.drop(row for row in (sequence.row, sequence.saved_row) if row is not None)
        sequence.computed, sequence.blocks, sequence.row, sequence.saved_row = 0, [], ZERO_ROW, None
        sequence.delegated = False
