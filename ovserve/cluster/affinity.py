"""Which replica should take a request: the one with the least to do, counting what its cache spares."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# A prefix is known by its length and a digest, so that no prompt is copied to a router.
Mark = tuple[int, bytes]
# Beside a reply of this length, another costs about as much as this many tokens of a prompt.
_TOKENS_FOR_A_NEIGHBOUR = 256
_SHORT_STRIDES, _STRIDE = (32, 64, 128), 256


@dataclass(frozen=True)
class Hint:
    """What a router is told of a request."""

    keys: np.ndarray  # as the prefix cache knows its tokens and images
    salt: str = ""
    boundaries: tuple[int, ...] = ()  # the lengths at which the replica will keep its state
    avoid: tuple[str, ...] = ()  # replicas that have failed it


@dataclass(frozen=True)
class Contender:
    name: str
    marks: frozenset[Mark]
    load: int  # requests
    batch: int  # how many it runs at once


def marks_of(keys: np.ndarray, salt: str, lengths: Iterable[int]) -> set[Mark]:
    digest, done, marks = hashlib.sha256(hashlib.sha256(salt.encode(errors="surrogatepass")).digest()), 0, set()
    for length in sorted(length for length in set(lengths) if length <= len(keys)):
        digest.update(keys[done:length].tobytes())
        marks.add((done := length, digest.digest()[:8]))
    return marks


def resumable_lengths(length: int, *, recurrent: bool) -> list[int]:
    """Recurrent state serves only the prefix that it was saved after. Keys and values alone serve any."""
    return [length] if recurrent else [*_SHORT_STRIDES, *range(_STRIDE, length, _STRIDE), length]


def rank(hint: Hint, contenders: list[Contender]) -> list[Contender]:
    """The best first. Equals keep their order."""
    own = marks_of(hint.keys, hint.salt, (length for contender in contenders for length, _ in contender.marks))

    def cost(contender: Contender) -> tuple[bool, bool, int]:
        spared, _ = max(own & contender.marks, default=(0, b""))
        work = contender.load * _TOKENS_FOR_A_NEIGHBOUR - spared
        return contender.name in hint.avoid, contender.load >= contender.batch, work

    return sorted(contenders, key=cost)
