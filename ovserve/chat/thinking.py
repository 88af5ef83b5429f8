"""The tokens with which a model begins and ends its thinking."""

from ovserve.chat.formats.base import ThinkingMarkers
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.events import ThinkingBudget


class ThinkingTokens:
    def __init__(self, tokenizer: Tokenizer, markers: ThinkingMarkers) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        self.start, self.end = map(tokenizer.added.get, (markers.start, markers.end))
        self._opening = [self.start, *tokenizer.encode(markers.opening.removeprefix(markers.start))]

    def after(self, prompt: list[int], *, continued: bool = False) -> tuple[bool, bool]:
        """Whether the prompt has begun the thinking, and whether the reply may think.

        A template may begin it, or begin and end it. So may a message that is `continued`, long before its end.
        """
        if self.start is None:
            return False, False
        for length in range(len(prompt), 0, -1):
            token = prompt[length - 1]
            if token == self._opening[-1] and prompt[length - len(self._opening) : length] == self._opening:
                return True, True
            if token == self.end:
                return False, False
            if not continued and self._tokenizer.spelling(token).strip():
                break
        return False, not continued

    def budget(self, tokens: int | None, *, begun: bool) -> ThinkingBudget | None:
        if tokens is None or self.start is None or self.end is None:
            return None
        closing = (*self._tokenizer.encode(self._markers.before_end), self.end)
        return ThinkingBudget(tokens, begun, self.start, (self.end,), closing)
