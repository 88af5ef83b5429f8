"""One reply's tokens, and what it holds in the caches."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from ovserve.common.events import Image, Prompt
from ovserve.engine.block_table import BlockTable
from ovserve.graphs.batch import ZERO_SLOT


class SequenceStatus(Enum):
    WAITING = auto()  # it is new, or was preempted, and holds nothing in the caches
    WAITING_FOR_REMOTE_KV = auto()  # it holds its blocks while another engine does its prefill
    RUNNING = auto()
    FINISHED = auto()

    @property
    def is_admitted(self) -> bool:
        return self in (SequenceStatus.RUNNING, SequenceStatus.WAITING_FOR_REMOTE_KV)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0  # tokens whose keys, values and state are in the caches
    tables: dict[int, BlockTable] = field(default_factory=dict)  # by window
    slot: int = ZERO_SLOT
    snapshot_slot: int | None = None  # a slot of the prefix cache, if its state is there and not yet in its own
    status: SequenceStatus = SequenceStatus.WAITING
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens after its last, for this step

    images: tuple[Image, ...] = ()
    unencoded: list[Image] = field(default_factory=list)
    boundaries: tuple[int, ...] = ()
    salt: str = ""
    cached: int | None = None  # tokens of the prompt that it was spared
    snapshots: dict[int, bool] = field(default_factory=dict)  # lengths to cache it at, and whether each is wanted
    awaits: tuple["Sequence", int] | None = None  # another that is computing this much of its prompt
    scored: int | None = None  # while its prompt's logprobs are wanted, how many tokens have given theirs

    request: int = 0
    waiting_since: int = 0  # in the scheduler's steps
    turn_end: int = 0

    def __post_init__(self) -> None:
        self.request = self.request or id(self)
        self._prompt_keys = prompt_keys(self.tokens, self.images)
        self._positions = _image_positions(len(self.tokens), self.images) if self.images else None

    @classmethod
    def of(cls, prompt: Prompt, salt: str) -> "Sequence":
        sequence = cls(list(prompt.tokens), images=prompt.images, salt=salt, request=prompt.request)
        sequence.unencoded, sequence.boundaries = list(prompt.images), prompt.boundaries
        return sequence

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.status is SequenceStatus.RUNNING and self.pending == 1

    @property
    def slots(self) -> tuple[int, ...]:
        """Those that it holds."""
        return (self.slot,) if self.snapshot_slot is None else (self.slot, self.snapshot_slot)

    @property
    def state_slot(self) -> int:
        """Where its recurrent state is now."""
        return self.snapshot_slot or self.slot

    @property
    def is_held_back(self) -> bool:
        """The one that it awaits is still running, and has yet to get there."""
        return bool(self.awaits and self.awaits[0].status.is_admitted and self.awaits[0].computed < self.awaits[1])

    @property
    def next_unencoded(self) -> Image | None:
        return next((image for image in self.unencoded if image.end > self.computed), None)

    @property
    def computable(self) -> int:
        """The pending tokens before an image that is still being encoded."""
        if self.status is not SequenceStatus.RUNNING:
            return 0
        image = self.next_unencoded
        return max(0, image.start - self.computed) if image else self.pending

    def keys(self, length: int) -> np.ndarray:
        """What the prefix cache knows its first tokens by."""
        reply = self.tokens[len(self._prompt_keys) : length]
        return np.concatenate([self._prompt_keys, reply]) if reply else self._prompt_keys[:length]

    def positions(self, start: int, end: int) -> np.ndarray:
        """M-RoPE's time, row and column for each token: [3, tokens], or [1, tokens] if they are all the same."""
        if self._positions is None:
            return np.arange(start, end)[None]
        # A prompt ends with text, and the reply counts on from there.
        last = self._positions.shape[1] - 1
        indices = np.arange(start, end)
        return self._positions[:, np.minimum(indices, last)] + np.maximum(indices - last, 0)


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    count: int
    slots: tuple[int, ...] = ()  # as `Batch` has them; by default the sequence's own
    interval: int = 0
    drafts: int = 0  # how many of its tokens are guesses

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end] + self.sequence.drafts[: self.drafts]

    @property
    def completes(self) -> bool:
        """Whether it reaches the last token, so that the next can be sampled."""
        return self.end >= len(self.sequence.tokens)

    @property
    def picks(self) -> int:
        """How many of its last tokens need logits."""
        return self.count if self.sequence.scored is not None else (1 + self.drafts) * self.completes


def prompt_keys(tokens: list[int], images: tuple[Image, ...]) -> np.ndarray:
    keys = np.array(tokens, np.int64)
    for image in images:
        keys[image.start : image.end] = image_keys(image.digest, image.end - image.start)
    return keys


def image_keys(digest: bytes, count: int) -> np.ndarray:
    """No token's id is negative."""
    return np.resize(np.frombuffer(digest, np.int64) | np.int64(-(2**63)), count)


def _image_positions(length: int, images: tuple[Image, ...]) -> np.ndarray:
    """An image moves the position on by its longer side, not by its number of tokens."""
    positions = np.tile(np.arange(length), (3, 1))
    for image in images:
        first = positions[0, image.start]
        positions[:, image.start : image.end] = first + np.indices((1, image.rows, image.columns)).reshape(3, -1)
        positions[:, image.end :] -= image.end - image.start - max(image.rows, image.columns)
    return positions
