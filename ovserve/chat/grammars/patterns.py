"""Reads a regex as JavaScript and Python write it. Where the two differ, a string must match in both."""

import re
from functools import lru_cache

import regex

from ovserve.chat.grammars.expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    LAST_CHARACTER,
    NOTHING,
    Choice,
    Expression,
    Ranges,
    Repeat,
    Sequence,
    Text,
    Unenforceable,
    any_but,
    characters,
    children,
    choice,
    intersection,
    merged,
    others,
    ranges_of,
    repeat,
    sequence,
    without,
)

SPACE = merged([*ranges_of(" \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (9, 13), (28, 31), (0x2000, 0x200A)])
_CLASSES = {"d": ((48, 57),), "w": ((48, 57), (65, 90), (95, 95), (97, 122)), "s": ranges_of(" \t\n\r\f\v")}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_LONGEST, _DEEPEST, _MOST_REPEATS, _MOST_PLACINGS = 20_000, 24, 100_000, 400
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,18})(,(\d{0,18}))?\})([?+]?)")
_GROUP = re.compile(r"\((?:\?(?::|P?<\w+>|(?P<look><?[=!])|(?P<flags>[a-zA-Z-]+:)|(?P<other>)))?")
_CODE = re.compile(r"\\(?:u([dD][89abAB]..)\\u([dD][c-fC-F]..)|[ux]\{(\w{1,6})\}|u(\w{4})|x(\w\w)|U(\w{8}))")
_PROPERTY = re.compile(r"\\([pP])(\{[\w= -]{1,60}\}|[A-Z])")
_ASSERTION = re.compile(r"(?P<start>\^|\\A)|(?P<end>\$|\\[zZ])|(?P<word>\\[bB])|\\[1-9]\d*|\\k<\w+>")


class PatternError(ValueError):
    pass


class _Anchor(Expression, frozen=True):
    at_start: bool


class _Lookahead(Expression, frozen=True):
    item: Expression
    negated: bool


@lru_cache(256)
def built_in(pattern: str) -> Expression:
    """One of our own."""
    return read_pattern(pattern, whole=True)[0]


def steps_to_read(pattern: str) -> int:
    """For a `WorkBudget`. All of Unicode is searched for each property."""
    properties, folds = _PROPERTY.findall(pattern), pattern.startswith("(?i")
    return (
        15 * len(pattern) + 100_000 * len(set(properties)) + 3000 * len(properties) + 500 * pattern.count("[") * folds
    )


def read_pattern(pattern: str, *, whole: bool = False) -> tuple[Expression, bool]:
    """The strings that have a match in them, and whether it is just those. If not, what can't be said is left out."""
    try:
        reader = _Reader(pattern)
        found = reader.place(reader.read(), EMPTY if whole else ANY_TEXT, EMPTY if whole else ANY_TEXT)
    except (Unenforceable, RecursionError):
        return ANY_TEXT, False
    return found, reader.exact


class _Reader:
    def __init__(self, pattern: str) -> None:
        if len(pattern) > _LONGEST:
            raise Unenforceable
        self._pattern, self._at, self._placings, self.exact = pattern, 0, 0, True
        self._dot = any_but("\n\r\u2028\u2029")
        self._folds = False
        if flags := self._take(re.compile(r"\(\?([isu]+)\)")):
            self._dot, self._folds = ANY_CHARACTER if "s" in flags[1] else self._dot, "i" in flags[1]

    def read(self) -> Expression:
        found = self._alternatives(0)
        if self._at < len(self._pattern):
            raise PatternError("a `)` has no `(`")
        return found

    def place(self, item: Expression, before: Expression | None, after: Expression) -> Expression:
        """Joins it to all that follows it, which gives anchors and lookaheads their meaning.

        `before` is what a search may skip, or None once a character may have been read.
        """
        if not _asserts(item):
            return sequence(before or EMPTY, item, after)
        if (placings := self._placings + 1) > _MOST_PLACINGS:
            raise Unenforceable
        self._placings = placings
        match item:
            case Choice(items):
                return choice(self.place(option, before, after) for option in items)
            case Repeat(inner, 0, 1):
                return self.place(choice([inner, EMPTY]), before, after)
            case Sequence((_Anchor(True), *rest)) if before is not None:
                return self.place(sequence(*rest), EMPTY, after)
            case Sequence((_Lookahead() as first, *rest)) if before == EMPTY:
                return self.place(first, EMPTY, self.place(sequence(*rest), EMPTY, after))
            case Sequence(items):
                for index, part in reversed(list(enumerate(items))):
                    after = self.place(part, None if index else before, after)
                return after
            case _Anchor(True) if before is not None:
                return after
            case _Anchor(False) if after in (EMPTY, ANY_TEXT):
                return before or EMPTY
            # Python's `$` also matches before a last line break, so dialects differ on what such a lookahead forbids.
            case _Lookahead(inner, negated) if not (negated and _asserts(inner)):
                ahead = self.place(inner, EMPTY if before == EMPTY else None, ANY_TEXT)
                if negated and not self.exact:
                    return sequence(before or EMPTY, after)  # it may forbid too much
                return sequence(before or EMPTY, (without if negated else intersection)(after, ahead))
        self.exact = False
        return sequence(before or EMPTY, _relaxed(item), after)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        self._at += len(text) * (found := self._pattern.startswith(text, self._at))
        return found

    def _alternatives(self, depth: int) -> Expression:
        if depth > _DEEPEST:
            raise Unenforceable
        options: list[list[Expression]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            if self._skip("|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom(depth)))
        return choice(sequence(*items) for items in options)

    def _repeated(self, item: Expression) -> Expression:
        if not (found := self._take(_QUANTIFIER)):
            return item
        sign, least, comma, most, mood = found.groups()
        low = int(least) if least else int(sign == "+")
        high = int(most) if most else low if least and not comma else 1 if sign == "?" else None
        if high is not None and high < low:
            raise PatternError(f"`{found[0]}` counts down")
        if max(low, high or 0) > _MOST_REPEATS:
            raise Unenforceable
        self.exact &= mood != "+"  # possessive
        return repeat(item, low, high)

    def _atom(self, depth: int) -> Expression:
        if group := self._take(_GROUP):
            if group["flags"] or group["other"] is not None:
                raise Unenforceable
            inner = self._alternatives(depth + 1)
            if not self._skip(")"):
                raise PatternError("a `(` has no `)`")
            self.exact &= group["look"] not in ("<=", "<!")
            look = group["look"]
            return inner if not look else EMPTY if "<" in look else _Lookahead(inner, look == "!")
        if found := self._take(_ASSERTION):
            if found["start"] or found["end"]:
                return _Anchor(bool(found["start"]))
            self.exact = False
            return EMPTY if found["word"] else ANY_TEXT
        if _QUANTIFIER.match(self._pattern, self._at):
            raise PatternError("a quantifier has nothing to repeat")
        if self._skip("."):
            return self._dot
        ranges = self._class() if self._skip("[") else self._folded(self._character())
        one = characters(ranges)
        return Text(chr(ranges[0][0])) if one != NOTHING and _is_single(ranges) else one

    def _class(self) -> Ranges:
        negated, ranges = self._skip("^"), list[tuple[int, int]]()
        # JavaScript's `[^]` is any character, and in other dialects a `]` that comes first is a member.
        literal = "]" in self._pattern[self._at + 1 :].partition("[")[0]
        while (literal and not ranges) or not self._skip("]"):
            if self._pattern.startswith(("[:", "&&"), self._at) and ":]" in self._pattern:
                raise Unenforceable
            wide = negated and self._pattern.startswith(r"\s", self._at)
            first = self._character()
            if _is_single(first) and not self._pattern.startswith("-]", self._at) and self._skip("-"):
                if not _is_single(last := self._character()):
                    first = (*first, *ranges_of("-"), *last)
                elif last < first:
                    raise PatternError("a range of characters counts down")
                else:
                    first = ((first[0][0], last[0][0]),)
            ranges += SPACE if wide else first
        return others(self._folded(merged(ranges))) if negated else self._folded(merged(ranges))

    def _folded(self, ranges: Ranges) -> Ranges:
        if not self._folds:
            return ranges
        cased = "".join(chr(code) for first, last in ranges for code in range(first, min(last, 0x52F) + 1))
        return merged([*ranges, *ranges_of("".join(other for c in cased if len(other := c.swapcase()) == 1))])

    def _character(self) -> Ranges:
        if found := self._take(_PROPERTY):
            return (others if found[1] == "P" else merged)(_having(found[2]))
        if found := self._take(_CODE):
            try:
                codes = [int(digits, 16) for digits in found.groups() if digits]
                return ranges_of(chr(codes[0] if len(codes) == 1 else (codes[0] - 0xD7C0 << 10) + codes[1] - 0xDC00))
            except (ValueError, OverflowError):
                raise PatternError(f"`{found[0]}` is no character") from None
        escaped = self._skip("\\")
        if not (character := self._pattern[self._at : self._at + 1]):
            raise PatternError("it ends too soon")
        self._at += 1
        if not (escaped and character.isascii() and character.isalnum()):
            return ranges_of(character)
        if character.lower() in _CLASSES:
            return _CLASSES.get(character) or others(SPACE if character == "S" else _CLASSES[character.lower()])
        if character not in _CONTROLS:
            raise Unenforceable
        return ranges_of(_CONTROLS[character])


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _asserts(item: Expression) -> bool:
    return isinstance(item, _Anchor | _Lookahead) or any(map(_asserts, children(item)))


def _relaxed(item: Expression) -> Expression:
    match item:
        case _Anchor() | _Lookahead():
            return EMPTY
        case Sequence(items):
            return sequence(*map(_relaxed, items))
        case Choice(items):
            return choice(map(_relaxed, items))
        case Repeat(inner, least, most):
            return repeat(_relaxed(inner), least, most)
    return item


@lru_cache(64)
def _having(name: str) -> Ranges:
    """The characters with a property of Unicode's."""
    try:
        runs = regex.compile(rf"\p{name}+")
    except regex.error:
        raise Unenforceable from None
    planes = ("".join(map(chr, range(start, start + 0x10000))) for start in range(0, LAST_CHARACTER, 0x10000))
    return merged((ord(run[0]), ord(run[-1])) for plane in planes for run in runs.findall(plane))
