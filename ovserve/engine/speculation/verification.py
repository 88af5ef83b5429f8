"""Adds draft tokens to a step that the scheduler has made, and keeps the state of those that are accepted."""

from collections.abc import Callable

from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.scheduler import Step
from ovserve.engine.sequence import Chunk, Sequence


def with_drafts(cache: CacheManager, step: Step, plan: Callable[[list[Sequence]], dict[Sequence, int]]) -> list[Chunk]:
    """`plan` says how many each sequence should have. No sequence is preempted for them."""
    # A step that has prefill in it has no arithmetic to spare.
    if not step.chunks or not all(chunk.count == 1 and chunk.completes for chunk in step.chunks):
        return step.chunks
    wanted, budget, chunks = plan([chunk.sequence for chunk in step.chunks]), step.spare_tokens, list(step.chunks)
    recurrent = cache.capacity.recurrent
    for index, chunk in enumerate(chunks):
        count, sequence = min(wanted.get(chunk.sequence, 0), budget), chunk.sequence
        if not count or chunk.slots[1] != sequence.slot:  # or it is taking a snapshot
            continue
        # The state after each draft goes to a slot of its own.
        if (spare := cache.reserve(sequence, chunk.end + count, count * recurrent)) is not None:
            chunks[index] = Chunk(sequence, chunk.start, 1 + count, chunk.slots + spare, int(recurrent), count)
            budget -= count
    return chunks


def settle(cache: CacheManager, chunk: Chunk, accepted: int) -> None:
    """Keeps the state after the last accepted draft. The keys of the rejected ones will be written over."""
    sequence, slots = chunk.sequence, list(chunk.slots[1:])
    sequence.computed += accepted
    if cache.capacity.recurrent:
        sequence.slot = slots.pop(accepted)
        cache.pools.slots.free(slots)
