"""Penalties, biases and bans. They touch few tokens, so they are kept as short arrays."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ovserve.common.request import SamplingParams

# It is finite, so that a grammar which allows only banned tokens can still go on.
_BAN = 1e9


class Adjustments:
    """Repetition covers the prompt and the reply; presence and frequency cover the reply alone."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params, window = params, params.repetition_window
        earlier = prompt[max(0, len(prompt) - window) :] if window is not None else prompt
        earlier = earlier if params.repetition_penalty != 1 else []
        self._seen, self._replied = Counter(earlier), Counter[int]()
        self._window = deque((token, False) for token in earlier) if window is not None else None
        tokens = [*self._seen, *params.logit_bias.keys() - self._seen.keys()]
        self._slots = {token: slot for slot, token in enumerate(tokens)}
        self._tokens = np.array(tokens, np.int64)
        self._divisors = np.where(np.arange(len(tokens)) < len(self._seen), np.float32(params.repetition_penalty), 1)
        self._offsets = np.array([params.logit_bias.get(token, 0) for token in tokens], np.float32)

    def count(self, token: int) -> None:
        if not self._params.penalises:
            return
        self._change(token, 1, replied=True)
        if self._window is not None:
            self._window.append((token, True))
            if len(self._window) > (self._params.repetition_window or 0):
                oldest, replied = self._window.popleft()
                self._change(oldest, -1, replied=replied)

    @contextmanager
    def applied(self, logits: np.ndarray, banned: list[int]) -> Iterator[None]:
        """Adjust `logits` in place, and put them back afterwards."""
        raw, unbanned = logits[self._tokens], logits[banned] if banned else None
        logits[self._tokens] = np.where(raw > 0, raw / self._divisors, raw * self._divisors) + self._offsets
        if banned:
            logits[banned] = -_BAN
        yield
        logits[self._tokens] = raw
        if banned:
            logits[banned] = unbanned

    def _change(self, token: int, by: int, *, replied: bool) -> None:
        params, slot = self._params, self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            self._tokens = np.append(self._tokens, token)
            self._divisors = np.append(self._divisors, np.float32(1))
            self._offsets = np.append(self._offsets, np.float32(0))
        self._seen[token] += by
        self._replied[token] += by * replied
        self._divisors[slot] = params.repetition_penalty if self._seen[token] else 1
        penalty = params.frequency_penalty * (times := self._replied[token]) + params.presence_penalty * (times > 0)
        self._offsets[slot] = params.logit_bias.get(token, 0) - penalty
