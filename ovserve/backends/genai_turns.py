"""Makes requests take turns on openvino-genai, which always serves its oldest first."""

from collections.abc import Callable

from ovserve.engine.fairness import TURN_STEPS, admit, shares, turn_end, victim_for
from ovserve.engine.sequence import Sequence

_FULL_CACHE = 0.9


class Turns:
    """A preempted sequence is given to openvino-genai again later, with all its tokens as the prompt."""

    def __init__(self, places: int, start: Callable[[Sequence], None], stop: Callable[[Sequence], None]) -> None:
        self._places, self._start, self._stop = places, start, stop
        self.waiting, self.running = list[Sequence](), list[Sequence]()
        self._pinned: set[Sequence] = set()
        self._steps = 0

    def add(self, sequence: Sequence, *, pinned: bool) -> None:
        """One that is `pinned` is never preempted, as a grammar can't be resumed."""
        sequence.waiting_since = self._steps
        self.waiting.append(sequence)
        self._pinned.update([sequence] * pinned)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._pinned.discard(sequence)

    def advanced(self, sequence: Sequence) -> None:
        sequence.computed, sequence.waiting_since = len(sequence.tokens) - 1, self._steps

    def schedule(self, cache_usage: float) -> None:
        self._steps += 1
        # With no blocks left, the youngest get no tokens although they have a place.
        starved = [each for each in self.running if self._steps - each.waiting_since > TURN_STEPS // 4]
        if starved and cache_usage > _FULL_CACHE:
            held = shares(self.running)
            self._make_way(min(starved, key=lambda each: held[each.request]), stays_cached=False)
        held = shares(self.running)
        queue = [each for each in self.waiting if not self._is_greedy(each, held[each.request])]
        admit(queue, self.running, self._try_to_start, self._make_way)

    def _is_greedy(self, sequence: Sequence, held: int) -> bool:
        """The last quarter of the places is not for a request that could never give them back."""
        return sequence in self._pinned and held > 0 and len(self.running) >= self._places * 3 // 4

    def _try_to_start(self, sequence: Sequence) -> bool:
        if self._is_greedy(sequence, shares(self.running)[sequence.request]):
            return True
        if has_room := len(self.running) < self._places:
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.computed, sequence.waiting_since = 0, self._steps
            sequence.turn_end = turn_end(self._steps, len(sequence.tokens))
            self._start(sequence)
        return has_room

    def _make_way(self, waiter: Sequence, *, stays_cached: bool = True) -> bool:
        others = [each for each in self.running if each is not waiter and each not in self._pinned]
        if victim := victim_for(waiter, others, self._steps, stays_cached=stays_cached):
            self._stop(victim)
            self.remove(victim)
            self.add(victim, pinned=False)
        return victim is not None
