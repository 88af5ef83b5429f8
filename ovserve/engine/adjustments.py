"""Penalties and biases. They touch few tokens, so they are kept as short arrays."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ovserve.request import Options


class Adjustments:
    """Repetition covers the prompt and the reply; presence and frequency cover the reply alone."""

    def __init__(self, options: Options, prompt: list[int]) -> None:
        self._options = options
        self._penalised = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        seen = set(prompt) if options.repetition_penalty != 1 else set()
        tokens = [*seen, *options.logit_bias.keys() - seen]
        self._slots = {token: slot for slot, token in enumerate(tokens)}
        self._replied: set[int] = set()
        self._tokens = np.array(tokens, np.int64)
        self._divisors = np.array([options.repetition_penalty if t in seen else 1 for t in tokens], np.float32)
        self._offsets = np.array([options.logit_bias.get(token, 0) for token in tokens], np.float32)

    def count(self, token: int) -> None:
        if not self._penalised:
            return
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            self._tokens = np.append(self._tokens, token)
            self._divisors = np.append(self._divisors, np.float32(1))
            self._offsets = np.append(self._offsets, np.float32(0))
        self._divisors[slot] = self._options.repetition_penalty
        self._offsets[slot] -= self._options.frequency_penalty
        if token not in self._replied:
            self._replied.add(token)
            self._offsets[slot] -= self._options.presence_penalty

    @contextmanager
    def applied(self, scores: np.ndarray) -> Iterator[None]:
        """Adjust `scores` in place, and put them back afterwards."""
        raw = scores[self._tokens]
        scores[self._tokens] = np.where(raw > 0, raw / self._divisors, raw * self._divisors) + self._offsets
        yield
        scores[self._tokens] = raw
