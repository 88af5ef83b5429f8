"""The tokens that a reply may not have next, and those that it must."""

from collections import deque

from ovserve.common.events import Prompt

# A model that is going to think says so at once, after white space at most.
_LATEST_OPENING = 3


class Rules:
    def __init__(self, prompt: Prompt, min_tokens: int, end_tokens: frozenset[int]) -> None:
        self._min_tokens, self._end_tokens, self._reply = min_tokens, list(end_tokens), list[int]()
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of banned runs, by what comes before them
        for *start, last in prompt.banned:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._last_tokens))
        self._thinking, self._forced = prompt.thinking, deque[int]()
        self._thoughts = 0 if prompt.thinking and prompt.thinking.begun else None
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
            if self._thoughts is not None:
                self._thoughts += 1
            elif token == thinking.opens:
                self._thoughts = 0
            if token in thinking.ends or (self._thoughts is None and len(self._reply) >= _LATEST_OPENING):
                self._thinking = None
            self._check_budget()

    def _check_budget(self) -> None:
        if self._thinking and self._thoughts is not None and self._thoughts >= self._thinking.budget:
            self._forced, self._thinking = deque(self._thinking.closing), None
