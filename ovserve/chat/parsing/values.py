"""Turns what a model wrote for a value into the JSON that the schema expects. Nothing is ever evaluated."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ovserve.chat.grammars.nodes import NUMBERS, kind_of
from ovserve.chat.parsing.arguments import ANY, Expected
from ovserve.chat.parsing.reader import Reader, Reading

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_CLOSERS, _QUOTES = {"{": "}", "[": "]", "(": ")"}, ('"', "'", "`")
_ESCAPES = dict(zip("bfnrt\"'`\\/", "\b\f\n\r\t\"'`\\/", strict=True))
_CODE = re.compile(r"u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}")
_NUMBER, _PADDED = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII), re.compile(r"\+?\d{1,99}", re.ASCII)
_WORD_ENDS, _DEEPEST = (*",]})<\n",), 100

# The markers that may follow a value. Where one follows a quote, that quote ends its string.
Closers = tuple[str, ...]


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonRepair:
    """Reads JSON, Python's and JavaScript's literals, or a mixture of them, and emits JSON as it goes.

    JSON that is valid and of the expected types keeps its value.
    """

    def __init__(self, reader: Reader, emit: Callable[[str], object], closers: Closers = ()) -> None:
        self._reader, self._emit, self._closers = reader, emit, closers
        self.closed = True  # no closing quote or bracket was missing
        self.guessed = False  # something was skipped, or a bare word was taken for a string

    def value(self, expected: Expected, depth: int = 0, *, in_object: bool = False) -> Reading[None]:
        reader, emit = self._reader, self._emit
        first = yield from reader.ahead(1)
        if first in _CLOSERS and depth < _DEEPEST:
            yield from self._container(expected, depth + 1)
        elif first in _QUOTES and "string" in expected.kinds:
            emit('"')
            closed = yield from self._string(lambda text: emit(dumps(text)[1:-1]), in_object=in_object)
            self._close('"', closed)
        elif first in _QUOTES:
            pieces: list[str] = []
            closed = yield from self._string(pieces.append, in_object=in_object)
            self._close(dumps(typed("".join(pieces), expected, self._closers)), closed)
        else:
            word = yield from self._word()
            value = _WORDS.get(word.lower(), word)
            is_number = _NUMBER.fullmatch(word)
            if expected.kinds - {"null"} == {"string"} and value is not None:
                self._close(dumps(word), not reader.is_cut)
            else:
                self._close(
                    word if is_number else dumps(typed(word, expected) if value is word else value), not reader.is_cut
                )
            self.guessed |= value is word and not is_number

    def _close(self, text: str, written: bool) -> None:
        """What `max_tokens` cuts off must never look whole."""
        self.closed &= written
        if written or not self._reader.is_cut:
            self._emit(text)

    def _word(self, *ends: str) -> Reading[str]:
        pieces: list[str] = []
        self._reader.put_back((yield from self._reader.until(pieces.append, *_WORD_ENDS, *ends)) or "")
        return "".join(pieces).strip()

    def _container(self, expected: Expected, depth: int) -> Reading[None]:
        reader, emit, count = self._reader, self._emit, 0
        closer = _CLOSERS[reader.take(1)]
        # Some templates show a call in doubled braces.
        doubled = closer == "}" and (yield from reader.skip("{"))
        emit("{" if closer == "}" else "[")
        while True:
            yield from reader.space()
            if (first := (yield from reader.ahead(1))) in ("", "<", *"}])"):  # `<` is a closing tag that came early
                break
            if first == ",":
                reader.take(1)
                continue
            emit(", " * bool(count))
            if closer == "}":
                key = yield from self._key()
                self._close(f"{dumps(key)}: ", not reader.is_cut)
            yield from self.value(
                expected.member(key) if closer == "}" else expected.item(count), depth, in_object=closer == "}"
            )
            count += 1
        # A bracket of another kind closes an outer container too, if there is one.
        closed = (yield from reader.skip(closer)) or (depth == 1 and (yield from reader.skip(*"}])")))
        self._close("}" if closer == "}" else "]", bool(closed))
        if doubled:
            yield from reader.skip("}")

    def _key(self) -> Reading[str]:
        reader, pieces = self._reader, list[str]()
        if (yield from reader.peek(*_QUOTES)):
            yield from self._string(pieces.append, is_key=True)
        else:
            pieces.append((yield from self._word(":", "=")))
        yield from reader.space()
        self.guessed |= not (yield from reader.skip(":", "="))
        yield from reader.space()
        return "".join(pieces)

    def _string(self, add: Callable[[str], object], *, in_object: bool = False, is_key: bool = False) -> Reading[bool]:
        reader = self._reader
        quote = reader.take(1)
        while marker := (yield from reader.until(add, quote, "\\")):
            if marker != quote:
                add((yield from self._escape()))
            elif is_key or (yield from self._ends_string(in_object)):
                return True
            else:
                add(quote)
        return False

    def _escape(self) -> Reading[str]:
        """A backslash that starts no escape is meant as it is, as in a path or a regex."""
        reader = self._reader
        if (first := (yield from reader.ahead(1))) in _ESCAPES:
            return _ESCAPES[reader.take(1)]
        for length in (5, 11) if first == "u" else ():
            if code := _CODE.fullmatch((yield from reader.ahead(length))):
                with suppress(ValueError):
                    text: str = json.loads(f'"\\{code[0]}"')
                    reader.take(length)
                    return text
        return "" if reader.is_cut else "\\"

    def _ends_string(self, in_object: bool) -> Reading[bool]:
        """Models leave the quotes in a string unescaped, so one ends it only if what follows could follow a string."""
        reader = self._reader
        read = yield from reader.space()
        following = yield from reader.ahead(1)
        ends = following in ("", *",]}") or (following in _QUOTES and "\n" in read)
        if following == "," and in_object:
            read += reader.take(1) + (yield from reader.space())
            ends = (yield from reader.ahead(1)) in ("", *_QUOTES, *"}<") or (yield from self._is_bare_key())
        elif following == ")":
            ends = not in_object
        elif not ends:
            ends = bool((yield from reader.peek(*self._closers)))
        reader.put_back(read)
        return ends

    def _is_bare_key(self) -> Reading[bool]:
        length = 1
        while len(text := (yield from self._reader.ahead(length))) == length <= 64 and text.isidentifier():
            length += 1
        return length > 1 and text.endswith(":")


def repaired(text: str, expected: Expected = ANY, closers: Closers = (), *, whole: bool = False) -> Any:
    """The array or object that the text is, or None. Unless it must be `whole`, its last closers may be missing."""
    reader, pieces = Reader(text.strip(), ended=True), list[str]()
    if not reader.text.startswith(tuple(_CLOSERS)):
        return None
    repair = JsonRepair(reader, pieces.append, closers)
    next(repair.value(expected), None)
    if repair.guessed or reader.text.strip("}]) \t\r\n") or (whole and not repair.closed):
        return None
    return decoded("".join(pieces))


def decoded(text: str, otherwise: Any = None) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return otherwise


def typed(text: str, expected: Expected, closers: Closers = (), *, exact: bool = False) -> Any:
    """What fits none of the expected types stays text, for the tool to refuse. What is `exact` needs no repair."""
    word, kinds = text.strip(), expected.kinds
    if "string" not in kinds and word.startswith("```") and word.endswith("```"):
        word = word[3:-3].removeprefix("json").strip()
    is_word = word in ("True", "False", "None") or ("string" not in kinds and word.lower() in _WORDS)
    value: Any = _WORDS[word.lower()] if is_word else decoded(word, text)
    if (
        expected.meant & {"array", "object"}
        and not exact
        and (container := repaired(word, expected, closers)) is not None
    ):
        value = container
    if isinstance(value, str):
        if "string" in kinds:
            return text
        if value is not text:  # as in "5"
            return typed(value, expected, closers)
        return int(word) if kinds & NUMBERS and _PADDED.fullmatch(word) else text
    if kind_of(value) == "integer" and "fraction" not in kinds and "integer" in kinds:
        return int(value)
    return value if kind_of(value) in kinds or "string" not in kinds else text
