"""Shares a model among requests: who starts next, and who is preempted for it."""

from collections import Counter
from collections.abc import Callable, Iterable

from ovserve.engine.sequence import Sequence

# A sequence keeps its place for this many steps before one that has none can take it.
TURN_STEPS = 256
# It keeps it longer for each token that it had to compute, or would have to again, so that turns can't thrash.
_PREFILL_TOKENS_FOR_A_STEP = 4


def turn_end(step: int, pending: int) -> int:
    return step + max(TURN_STEPS, pending // _PREFILL_TOKENS_FOR_A_STEP)


def shares(running: Iterable[Sequence]) -> Counter[int]:
    """How many sequences each request has running."""
    return Counter(sequence.request for sequence in running)


def admit(
    queue: list[Sequence],
    running: list[Sequence],
    try_to_start: Callable[[Sequence], bool],
    make_way: Callable[[Sequence], bool],
) -> None:
    """The request with the fewest sequences running goes first, and then the order of arrival decides."""
    while queue:
        held = shares(running)
        queue.remove(sequence := min(queue, key=lambda waiter: held[waiter.request]))
        while not try_to_start(sequence):
            if not make_way(sequence):
                return


def greediest(running: list[Sequence]) -> Sequence:
    """The youngest sequence of the request that has the most."""
    held = shares(running)
    return max(reversed(running), key=lambda sequence: held[sequence.request])


def victim_for(waiter: Sequence, running: list[Sequence], step: int, *, stays_cached: bool) -> Sequence | None:
    """The sequence that must make way for one that there is no room for, if any must."""
    held = shares(running)
    if running and held[(victim := greediest(running)).request] > held[waiter.request] + 1:
        return victim
    # Most waits end by themselves, and then taking turns would only make everyone finish later.
    if held[waiter.request] or step < waiter.waiting_since + TURN_STEPS // 4:
        return None
    ends = {
        sequence: sequence.turn_end + (0 if stays_cached else len(sequence.tokens) // _PREFILL_TOKENS_FOR_A_STEP)
        for sequence in running
        if sequence.pending == 1
    }
    return min((sequence for sequence in ends if ends[sequence] <= step), key=ends.__getitem__, default=None)
