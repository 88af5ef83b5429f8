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
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.ended = text, ended  # what is unread
        self.cut = False  # it has ended for lack of tokens
        self._record: list[str] | None = None

    @property
    def is_cut(self) -> bool:
        """Just here."""
        return self.cut and not self.text

    def feed(self, text: str) -> None:
        self.text += text
        if self._record is not None:
            self._record.append(text)

    def mark(self) -> None:
        self._record = [self.text]

    def marked(self) -> str:
        """What has been read since the mark."""
        whole = "".join(self._record or ())
        return whole[: len(whole) - len(self.text)]

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def drop_if_cut(self, is_at_end: bool) -> bool:
        """Drops the rest, if it is the start of some markup that `max_tokens` has cut off."""
        if is_dropped := self.cut and is_at_end:
            self.text = ""
        return is_dropped

    def ahead(self, count: int) -> Reading[str]:
        """The next characters, unread. There are fewer only at the end."""
        while len(self.text) < count and not self.ended:
            yield
        return self.text[:count]

    def rest(self) -> Reading[str]:
        """All that is still to come, unread."""
        while not self.ended:
            yield
        return self.text

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, *choices: str) -> Reading[str | None]:
        """The first of the choices that comes next, unread."""
        for choice in choices:
            while choice.startswith(self.text) and choice != self.text and not self.ended:
                yield
            if self.text.startswith(choice):
                return choice
        return None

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
