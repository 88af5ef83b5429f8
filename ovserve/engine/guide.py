"""Guided decoding: llguidance's token masks hold one reply to a grammar. The model's thinking is unconstrained."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import psutil
from llguidance import LLMatcher, LLTokenizer

from ovserve.common.constraint import Constraint, reason_in
from ovserve.errors import RequestError
from ovserve.system import posix

# A matcher learns states as it goes. Past this, it is replaced by one that knows only those on the reply's own path.
GROWTH, _GROWTH_FOR_A_TOKEN = 2 << 20, 256
# Every reply in a step waits for each mask. An ordinary one takes up to 4 ms with a vocabulary of 250,000.
_MASK_SECONDS, _SPARE_SECONDS = 0.02, 1.0


@dataclass
class RequestShare:
    """What the sequences of one request are using of an engine."""

    running: int = 0
    spare_seconds: float = _SPARE_SECONDS  # for masks that take longer than their own time


class Guide:
    def __init__(
        self, constraint: Constraint, share: RequestShare, end_tokens: list[int], release: Callable[["Guide"], None]
    ) -> None:
        self.constraint, self.share, self._release = constraint, share, release
        self.ready: Future[None] = Future()  # the rest may be used once this is done
        self._thinking, self._holding = constraint.thinking, not constraint.calls_only
        # Tokens that the grammar doesn't see: one that starts the thinking, and the blank line after it.
        self._free: tuple[int, ...] = (
            () if constraint.thinking or constraint.think_start is None else (constraint.think_start,)
        )
        self._banned_in_thinking = [*end_tokens, *constraint.banned_in_thinking]
        self._trigger, self._tail, self._consumed = constraint.trigger.encode(), b"", list[int]()
        self._grown, self._process = 0, psutil.Process()

    def start(self, tokenizer: LLTokenizer, original: LLMatcher) -> None:
        self._tokenizer, self._original, self._matcher = tokenizer, original, original.deep_copy()

    def close(self) -> None:
        """Frees its memory for those that wait."""
        self._release(self)

    def drop(self) -> None:
        for name in ("_original", "_matcher"):
            vars(self).pop(name, None)

    @property
    def banned(self) -> list[int]:
        """The ids that may not come next, even though `allowed` gives None."""
        return self._banned_in_thinking if self._thinking else []

    def allowed(self) -> np.ndarray | None:
        """The ids that may come next, or None for any."""
        if self._thinking or not self._holding:
            return None
        started, before = time.thread_time(), self._process.memory_info().rss
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._grown += max(0, self._process.memory_info().rss - before)
        if self._grown > GROWTH + _GROWTH_FOR_A_TOKEN * len(self._consumed) and not self._matcher.is_error():
            self._grown, self._matcher = 0, self._original.deep_copy()
            self._matcher.consume_tokens(self._consumed)
            posix.trim_heap()  # or else the next growth would go unseen
        spare = min(_SPARE_SECONDS, self.share.spare_seconds + _MASK_SECONDS) - (time.thread_time() - started)
        self.share.spare_seconds = spare
        if self._matcher.is_error() or spare < 0:
            reason = reason_in(self._matcher.get_error()) or "it takes too long for each token"
            raise RequestError(f"`{self.constraint.field}` can't be enforced: {reason}.", self.constraint.field)
        bits = np.unpackbits(mask, count=self._tokenizer.vocab_size, bitorder="little")
        bits[list(self._free)] = 1
        return np.flatnonzero(bits.view(bool))

    def consume(self, token: int) -> None:
        free, self._free = self._free, ()
        if self.constraint.calls_only:
            self._watch(token)
        elif self._thinking:
            if token == self.constraint.think_end:
                self._thinking, self._free = False, self.constraint.blank_lines
        elif token in free:
            self._thinking = token == self.constraint.think_start
        else:
            self._consumed.append(token)
            self._matcher.consume_token(token)

    def _watch(self, token: int) -> None:
        """Text is free up to the trigger, however that is spelled, and again once the grammar is met."""
        text = self._tail + self._tokenizer.decode_bytes([token]) * (not self._tokenizer.is_special_token(token))
        self._tail = text[max(0, len(text) + 1 - len(self._trigger)) :]
        if self._holding:
            self._hold([token])
        if not self._holding and self._trigger in text:
            self._matcher.rollback(len(self._consumed))
            self._consumed = []
            self._hold(self._tokenizer.tokenize_bytes(text.rpartition(self._trigger)[2]))

    def _hold(self, tokens: list[int]) -> None:
        """A token that was forced, as at the end of a thinking budget, may break the call off."""
        count = self._matcher.try_consume_tokens(tokens)
        self._consumed += tokens[:count]
        self._holding = count == len(tokens) and not self._matcher.is_accepting()
