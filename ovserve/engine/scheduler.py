"""Decides which tokens each step computes: who is admitted, who is preempted, and how the token budget is spent."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.cache.prefix_cache import Match, common_length
from ovserve.engine.cache.snapshots import WORTH_SHARING, request_snapshot
from ovserve.engine.fairness import admit, greediest, turn_end, victim_for
from ovserve.engine.sequence import Chunk, Sequence, SequenceStatus

# While others are decoding, prefill advances in chunks this small, which bounds the gap between their tokens.
PREFILL_TOKENS_BESIDE_DECODES = 64
_LEAST_SCORED = 16
# A lookup compares a prompt with the whole prefix cache, and little changes until a sequence leaves.
_STEPS_BETWEEN_LOOKUPS = 32

# Whether another engine does a sequence's prefill, given how many of its tokens are cached here.
IsRemote = Callable[[Sequence, int], bool]


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk]
    spare_tokens: int  # of its budget


class Scheduler:
    def __init__(self, cache: CacheManager, is_remote: IsRemote | None = None) -> None:
        self._cache, self._capacity, self._is_remote = cache, cache.capacity, is_remote
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._steps = 0
        self._blocked: dict[Sequence, int] = {}  # the step at which one that found no room tries again

    def add(self, sequence: Sequence) -> None:
        sequence.status, sequence.waiting_since = SequenceStatus.WAITING, self._steps
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.status.is_admitted:
            self._stop(sequence, keep=sequence.status is SequenceStatus.RUNNING)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        sequence.status = SequenceStatus.FINISHED

    def schedule(self) -> Step:
        """The next step, which counts as computed from here on. The caller commits the cache before running it."""
        self._steps += 1
        self._extend_or_preempt()
        if self.waiting:
            queue = [sequence for sequence in self.waiting if not sequence.is_held_back]
            admit(queue, self.running, self._try_to_admit, self._make_way)
        most_decoding, budget = self._step_limits()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        # Prefill keeps a quarter of a crowded step, and sequences that don't all fit in it take turns.
        most_decoding = min(most_decoding, budget - budget // 4 * (len(decoding) < len(self.running)))
        first = self._steps * most_decoding % len(decoding) if len(decoding) > most_decoding else 0
        counts = dict.fromkeys((decoding[first:] + decoding[:first])[:most_decoding], 1)
        counts |= self._share_prefill(min(budget - len(counts), self._most_prefill_tokens(len(counts))))
        chunks = [self._cache.advance(sequence, count) for sequence, count in counts.items()]
        return Step(chunks, budget - sum(counts.values()))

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

    def _most_prefill_tokens(self, decoding: int) -> int:
        most = PREFILL_TOKENS_BESIDE_DECODES if decoding else self._capacity.step_tokens
        if all(sequence.scored is None for sequence in self.running):
            return most
        # Every token of a scored prompt takes a row of logits, and the memory planned has one for each sequence.
        return min(most, max(_LEAST_SCORED, self._capacity.sequences - decoding))

    def _share_prefill(self, budget: int) -> dict[Sequence, int]:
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

    def _extend_or_preempt(self) -> None:
        """When blocks run out, a sequence gives up its own and is recomputed later."""
        for sequence in list(self.running):
            while sequence.status is SequenceStatus.RUNNING and not self._cache.extend(sequence):
                self._preempt(greediest(self.running), keep=False)
                self.waiting.rotate()  # it is first in line

    def _make_way(self, waiter: Sequence) -> bool:
        stays_cached = self._cache.prefix_caching and len(self.running) == self._capacity.sequences
        if victim := victim_for(waiter, self.running, self._steps, stays_cached=stays_cached):
            self._preempt(victim, keep=victim.status is SequenceStatus.RUNNING)
        return victim is not None

    def _preempt(self, sequence: Sequence, *, keep: bool) -> None:
        self._stop(sequence, keep=keep)
        self.add(sequence)

    def _stop(self, sequence: Sequence, *, keep: bool) -> None:
        self.running.remove(sequence)
        self._cache.free(sequence, keep=keep)
        self._blocked.clear()

    def _try_to_admit(self, sequence: Sequence) -> bool:
        """False if there is no room for it. It may turn out to wait for another sequence instead."""
        if len(self.running) == self._capacity.sequences or self._steps < self._blocked.get(sequence, 0):
            return False
        # The last token is always computed, for its logits.
        reusable = len(sequence.tokens) - 1 if sequence.scored is None else sequence.scored
        match = self._cache.lookup(sequence, reusable)
        remote = bool(self._is_remote and self._is_remote(sequence, match.length))
        # A remote prefill has no state from within its prompt, so only the same prompt is worth waiting for.
        shared = self._follow(sequence, reusable, reusable if remote else match.length + WORTH_SHARING)
        if sequence.awaits:
            return True
        choices = [match] if self.running else [match, Match()]
        if not any(self._cache.allocate(sequence, choice, remote=remote) for choice in choices):
            self._blocked = {sequence: self._steps + _STEPS_BETWEEN_LOOKUPS}
            return False
        self._cache.plan_snapshots(sequence, max(shared, match.shared))
        sequence.status = SequenceStatus.WAITING_FOR_REMOTE_KV if remote else SequenceStatus.RUNNING
        sequence.turn_end, self._blocked = turn_end(self._steps, sequence.pending), {}
        if sequence.cached is None and not remote:
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _follow(self, sequence: Sequence, reusable: int, least: int) -> int:
        """The longest prefix that it shares with a running sequence. It waits for one of `least` tokens or more."""
        keys, longest, sequence.awaits = sequence.keys(reusable), 0, None
        for leader in self.running if self._cache.prefix_caching else ():
            common = common_length(leader.keys(reusable), keys) if leader.salt == sequence.salt else 0
            longest = max(longest, common)
            if common >= max(least, WORTH_SHARING, leader.computed + 1):
                sequence.awaits = leader, request_snapshot(leader, common)
                break
        return longest
