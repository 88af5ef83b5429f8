"""Drafts by finding the latest tokens earlier in the sequence, and copying what followed them there."""

from collections.abc import Sequence

MATCH_LENGTHS = (12, 5, 3, 2)


class Lookup:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes the search one native call

    def find(self, tokens: Sequence[int], count: int) -> tuple[int, list[int]]:
        """The length of the match, and up to `count` tokens."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        best = 0, list[int]()
        for length in reversed(MATCH_LENGTHS):
            if (start := self._text.rfind(self._text[-length:], 0, len(self._text) - 1)) < 0:
                break
            best = length, list(tokens[start + length : start + length + count])
        return best
