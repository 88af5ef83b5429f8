"""Text that arrives in pieces.

Each way of reading it is a coroutine that waits until more text couldn't change its result. So a parser built on
them gives the same result however the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
_NOT_SPACE = re.compile(r"\S")
_LONGEST_NAME = 256


class Reader:
    def __init__(self) -> None:
        self.text = ""  # what is unread
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, *choices: str) -> Reading[str | None]:
        """The choice that comes next, unread. None may be the start of another."""
        while True:
            if found := next((choice for choice in choices if self.text.startswith(choice)), None):
                return found
            if self.ended or not any(choice.startswith(self.text) for choice in choices):
                return None
            yield

    def skip(self, *choices: str) -> Reading[str]:
        """Reads the choice that comes next, if one does."""
        return self.take(len((yield from self.peek(*choices)) or ""))

    def space(self) -> Reading[str]:
        pieces = []
        while not (found := _NOT_SPACE.search(self.text)) and not self.ended:
            pieces.append(self.take(len(self.text)))
            yield
        return "".join(pieces) + self.take(found.start() if found else len(self.text))

    def until(self, emit: Callable[[str], object], *markers: str) -> Reading[str | None]:
        """Emits the text before the first marker, and reads and gives that. No marker may start inside another."""
        whole, begun = _patterns(markers)
        while not (found := whole.search(self.text)):
            unsure = None if self.ended else begun.search(self.text, max(0, len(self.text) - _LONGEST_NAME))
            emit(self.take(unsure.start() if unsure else len(self.text)))
            if self.ended:
                return None
            yield
        emit(self.take(found.start()))
        return self.take(len(found[0]))

    def name(self, closer: str) -> Reading[str | None]:
        """A short text on one line, with its closer, which is read only if there is one."""
        while not (found := re.search(f"[{closer}\n]", self.text[:_LONGEST_NAME])):
            if self.ended or len(self.text) >= _LONGEST_NAME:
                return None
            yield
        return self.take(found.end())


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    starts = [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
