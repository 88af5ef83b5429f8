"""At which lengths a prompt goes into the prefix cache.

Full attention's blocks serve every prefix of a prompt. Recurrent state and sliding windows serve only the places
where a snapshot was taken, so those must be guessed.
"""

from ovserve.engine.sequence import Sequence
from ovserve.graphs.batch import Capacity

# Fewer tokens than this are computed sooner than a snapshot is taken; or than another sequence is waited for.
WORTH_SAVING, WORTH_SHARING = 16, 32
_SHORTEST_INTERVAL, _MOST_INTERVALS = 1024, 8


def plan_snapshots(sequence: Sequence, shared: int, capacity: Capacity) -> dict[int, bool]:
    """Each length, and whether it is known to be wanted. `shared` is how much another prompt has in common with it."""
    length = len(sequence.tokens)
    whole = {} if capacity.recurrent else {length: True}
    if whole and not any(0 < window <= length for window in capacity.blocks):
        return whole
    interval = _SHORTEST_INTERVAL * -(-length // (_SHORTEST_INTERVAL * _MOST_INTERVALS))
    planned = dict.fromkeys(range(interval, length - interval // 2, interval), False)
    planned |= dict.fromkeys(sequence.boundaries, True) | whole
    # Where two prompts have parted, a third is likely to.
    if shared >= WORTH_SHARING + max([sequence.computed, *(n for n in planned if n <= shared)]):
        planned[shared] = True
    return planned


def request_snapshot(sequence: Sequence, length: int) -> int:
    """For another sequence to start from. Gives its length, which is a little less if one is planned there."""
    near = (n for n in sequence.snapshots if length - WORTH_SAVING < n <= length and n > sequence.computed)
    sequence.snapshots[length := max(near, default=length)] = True
    return length
