"""The logits processors that ban or force a token: `min_tokens`, `bad_words` and the thinking budget."""

from collections import deque

from ovserve.common.events import Prompt

# A model that is going to think says so at once, after white space at most.
_LATEST_OPENING = 3


class Rules:
    def __init__(self, prompt: Prompt, min_tokens: int, end_tokens: frozenset[int]) -> None:
        self._min_tokens, self._end_tokens, self._reply = min_tokens, list(end_tokens), list[int]()
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of bad words, by what comes before them
        for *start, last in prompt.bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._last_tokens))
        self._thinking, self._forced = prompt.thinking_budget, deque[int]()
        self._thinking_tokens = 0 if prompt.thinking_budget and prompt.thinking_budget.begun else None
        self._check_budget()

    @property
    def forced(self) -> int | None:
        return self._forced[0] if self._forced else None

    def banned(self) -> list[int]:
        reply = self._reply
        starts = (tuple(reply[len(reply) - length :]) for length in self._lengths if length <= len(reply))
        banned = [token for start in starts for token in self._last_tokens.get(start, ())]
        return banned + self._end_tokens if len(reply) < self._min_tokens else banned

    def count(self, token: int) -> None:
        self._reply.append(token)
        if self._forced:
            self._forced.popleft()
        elif thinking := self._thinking:
            if self._thinking_tokens is not None:
                self._thinking_tokens += 1
            elif token == thinking.start_token:
                self._thinking_tokens = 0
            if token in thinking.end_tokens or (self._thinking_tokens is None and len(self._reply) >= _LATEST_OPENING):
                self._thinking = None
            self._check_budget()

    def _check_budget(self) -> None:
        if self._thinking and self._thinking_tokens is not None and self._thinking_tokens >= self._thinking.tokens:
            self._forced, self._thinking = deque(self._thinking.closing), None
