"""Cache-aware routing: a request goes to the replica with the least to do, counting its prefix cache's hits."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# A prefix is known by its length and a digest, so that no prompt is copied to a router.
PrefixHash = tuple[int, bytes]
# Beside a reply of this length, another costs about as much as this many tokens of a prompt.
_TOKENS_PER_REQUEST = 256
_SHORT_STRIDES, _STRIDE = (32, 64, 128), 256


@dataclass(frozen=True)
class Hint:
    """What a router is told of a request."""

    keys: np.ndarray  # as the prefix cache knows its tokens and images
    salt: str = ""
    boundaries: tuple[int, ...] = ()  # the lengths at which the replica will keep its state
    avoid: tuple[str, ...] = ()  # replicas that have failed it


@dataclass(frozen=True)
class ReplicaState:
    name: str
    hashes: frozenset[PrefixHash]
    load: int  # requests
    batch: int  # how many it runs at once


def prefix_hashes(keys: np.ndarray, salt: str, lengths: Iterable[int]) -> set[PrefixHash]:
    digest, done, hashes = hashlib.sha256(hashlib.sha256(salt.encode(errors="surrogatepass")).digest()), 0, set()
    for length in sorted(length for length in set(lengths) if length <= len(keys)):
        digest.update(keys[done:length].tobytes())
        hashes.add((done := length, digest.digest()[:8]))
    return hashes


def resumable_lengths(length: int, *, any_prefix: bool) -> list[int]:
    """A snapshot of state or of a sliding window serves only the prefix that it was taken after."""
    return [*_SHORT_STRIDES, *range(_STRIDE, length, _STRIDE), length] if any_prefix else [length]


def rank(hint: Hint, replicas: list[ReplicaState]) -> list[ReplicaState]:
    """The best first. Equals keep their order."""
    own = prefix_hashes(hint.keys, hint.salt, (length for replica in replicas for length, _ in replica.hashes))

    def cost(replica: ReplicaState) -> tuple[bool, bool, int]:
        cached, _ = max(own & replica.hashes, default=(0, b""))
        work = replica.load * _TOKENS_PER_REQUEST - cached
        return replica.name in hint.avoid, replica.load >= replica.batch, work

    return sorted(replicas, key=cost)
