"""Parses Qwen3-Coder's form of a call: `<function=NAME>`, then `<parameter=KEY>VALUE</parameter>` for each argument.

It only looks like XML. Values are raw text, and models leave closing tags out, repeat them and misspell them.
"""

import re
from typing import Any

from ovserve.chat.parsing.arguments import Expected
from ovserve.chat.parsing.calls import CallSink, Emit
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.values import dumps, repaired, typed

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
END_VALUE = f"\n{END_PARAMETER}\n"
CLOSERS = (END_CALL, END_FUNCTION)
FUNCTIONS, _PARAMETERS = (FUNCTION, "<function name="), (PARAMETER, "<parameter name=")
_BETWEEN_VALUES = (*_PARAMETERS, END_FUNCTION, END_CALL, CALL, FUNCTION)
_ENVELOPE = (END_PARAMETER, END_FUNCTION, END_CALL, "</invoke>")
_TAG_START, _LONGEST_TAG = re.compile(r"</[\w/.:-]*"), 64
_END_OF_EXAMPLE = re.compile(rf"{END_FUNCTION}(\s*{END_CALL})?")
_LONGEST_NULL = len("null")


def clean_name(text: str) -> str:
    return text.strip(" \t\r\n>\"'")


def read_call(reader: Reader, calls: CallSink, *, tagged: bool, enforced: bool) -> Reading[bool]:
    """From the name on. False if it is no call after all; one that is cut off before its arguments is dropped."""
    if (written := (yield from reader.name(">"))) is None:
        return reader.drop_if_cut(tagged and len(reader.text.split()) < 2)
    name = calls.tools.resolve(clean_name(written))
    # Models leave out the outer tag, but only a known name tells that from prose.
    if not name or not (tagged or name in calls.tools):
        return False

    def read(emit: Emit, exact: bool) -> Reading[None]:
        whole = yield from _read_arguments(reader, calls.tools.expected(name), emit, exact=exact)
        emit("" if reader.cut and not whole else "}")

    return (yield from calls.stream(name, read, enforced=enforced and written == f"{name}>"))


def _read_arguments(reader: Reader, expected: Expected, emit: Emit, *, exact: bool) -> Reading[bool]:
    """Emits them as a JSON object, all but its closing brace. False if the text ended within the call.

    A call is `exact` if a grammar holds it, and is then read just as the grammar reads it.
    """
    arguments, whole, skipped = _Arguments(expected, emit, exact), True, list[str]()
    marker = yield from reader.until(skipped.append, *_BETWEEN_VALUES)
    if marker not in _PARAMETERS and isinstance(body := repaired("".join(skipped), expected, CLOSERS), dict):
        emit(dumps(body)[:-1])  # as Llama writes them
    else:
        emit("{")
    while marker in _PARAMETERS:
        # A key that the schema names may hold any character.
        known = yield from reader.skip(*sorted((f"{key}>\n" for key in expected.keys), key=len, reverse=True))
        key = known[:-2] if known else clean_name((yield from reader.name(">")) or "")
        if known or key:
            if not known:
                yield from reader.skip("\n", "\r\n")
            arguments.begin(key)
            if not exact:
                whole = yield from _read_value(reader, arguments, key)
            elif not (yield from reader.skip(END_VALUE[1:])):
                whole = bool((yield from reader.until(arguments.add, END_VALUE)))
                arguments.add("\n" * whole)
            arguments.end(cut=reader.is_cut and not whole)
        marker = yield from reader.until(str, *_BETWEEN_VALUES)
    arguments.finish()
    reader.put_back(marker if marker in (CALL, END_CALL, FUNCTION) else "")
    return whole and marker is not None


def _read_value(reader: Reader, arguments: "_Arguments", key: str) -> Reading[bool]:
    """Tags end the value only if what follows them fits, since a value may well be a text about these tags."""
    while marker := (yield from reader.until(arguments.add, "</", *_PARAMETERS, FUNCTION)):
        if marker == FUNCTION:
            arguments.add(marker + (yield from _example(reader)))
        elif marker != "</" and not (yield from _starts_another(reader, arguments.unseen)):
            arguments.add(marker)
        elif marker != "</":
            reader.put_back(marker)
            return True
        else:
            reader.put_back(marker)
            run = yield from _closing_tags(reader)
            ends = yield from _ends_value(reader, [tag for tag, _ in run], key)
            own = _own_tags(arguments.text, run, key) if ends else len(run)
            arguments.add("".join(map("".join, run[:own])))
            if ends:
                is_last = not (yield from reader.peek(*_PARAMETERS))
                reader.put_back("".join(tag + gap for tag, gap in run[own:] if tag in _ENVELOPE and is_last))
                return True
    return False


def _example(reader: Reader) -> Reading[str]:
    """The rest of a call that is quoted in a value. It was only mentioned, unless the reply has a closer to spare."""
    rest = yield from reader.rest()
    found = _END_OF_EXAMPLE.search(rest)
    return reader.take(found.end()) if found and rest.count(END_FUNCTION) > rest.count(FUNCTION) + 1 else ""


def _starts_another(reader: Reader, keys: list[str]) -> Reading[bool]:
    return bool((yield from reader.peek(*(f"{quote}{key}{quote}>" for key in keys for quote in ("", '"')))))


def _closing_tags(reader: Reader) -> Reading[list[tuple[str, str]]]:
    """Those that come next, each with the white space after it."""
    run = []
    while (yield from reader.peek("</")):
        length = 2
        while length < _LONGEST_TAG and len(text := (yield from reader.ahead(length + 1))) > length:
            if not _TAG_START.fullmatch(text):
                length += text.endswith(">")
                break
            length += 1
        run.append((reader.take(length), (yield from reader.space())))
    return run


def _closes_value(tag: str, key: str) -> bool:
    return tag.startswith(END_PARAMETER[:-1]) or tag == f"</{key}>"


def _ends_value(reader: Reader, tags: list[str], key: str) -> Reading[bool]:
    closes, outer = any(_closes_value(tag, key) for tag in tags), {*CLOSERS} & {*tags}
    following = yield from reader.peek(*_PARAMETERS, CALL, FUNCTION)
    if following in _PARAMETERS:
        return closes
    if following:
        return closes or END_CALL in tags
    if reader.ended and any(tag.startswith(reader.text) for tag in (PARAMETER, CALL)):
        return closes or bool(outer) or (reader.cut and END_PARAMETER.startswith(tags[-1]))
    if closes + len(outer) < 2:
        return False
    # Either prose follows the call, or the tags were text, and then the real ones are still to come.
    pieces: list[str] = []
    marker = yield from reader.until(pieces.append, END_PARAMETER, *_PARAMETERS, CALL, FUNCTION)
    reader.put_back("".join(pieces) + (marker or ""))
    return marker != END_PARAMETER


def _own_tags(text: str, run: list[tuple[str, str]], key: str) -> int:
    """How many of the tags at the end of a value are part of it, and not the call's own or strays."""
    last = max((index for index, (tag, _) in enumerate(run) if tag == END_PARAMETER), default=None)
    for index, (tag, gap) in enumerate(run[:last]):
        is_suspect = tag in (*_ENVELOPE, f"</{key}>")
        if last is None:
            is_suspect |= tag.startswith(("</parameter", "</function")) or END_PARAMETER.startswith(tag)
        opened = len(re.findall(rf"<{re.escape(tag[2:-1])}[\s=>]", text)) > text.count(tag) if is_suspect else True
        in_prose = last is not None and tag in _ENVELOPE and not text.endswith("\n") and "\n" in gap
        if not (opened or in_prose):
            return index
        text += tag + gap
    return len(run) if last is None else last


class _Arguments:
    """A string is streamed. Anything else can be typed only when it is whole."""

    def __init__(self, expected: Expected, emit: Emit, exact: bool) -> None:
        self._expected, self._emit, self._exact = expected, emit, exact
        self._readings: dict[str, list[Any]] = {}
        # Where the branches of a schema type a key differently, it and those after it wait for the rest of the call.
        self._waiting: list[str] = []
        self._emitted = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def unseen(self) -> list[str]:
        return [key for key in self._expected.keys if key not in self._readings and key != self._key]

    def begin(self, key: str) -> None:
        self._key, self._own = key, self._expected.member(key)
        self._pieces, self._held, self._streaming = list[str](), "", False

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if self._waiting or self._own.kinds - {"null"} != {"string"}:
            return
        # The line break before the closing tag is not part of the value.
        certain = (held := self._held + text).removesuffix("\n")
        self._held = held
        if self._streaming or "null" not in self._own.kinds or len(certain.strip()) > _LONGEST_NULL:
            self._emit(dumps(certain)[1:-1] if self._streaming else self._member(self._key, certain)[:-1])
            self._held, self._streaming = held[len(certain) :], True

    def end(self, *, cut: bool) -> None:
        text, key = self.text.removesuffix("\n"), self._key
        value = text if self._streaming or cut else typed(text, self._own, CLOSERS, exact=self._exact)
        is_ambiguous = value is not text and "string" in self._own.kinds
        self._readings[key] = [value, text] if is_ambiguous else [value]
        if self._streaming:
            self._emit('"')
        elif self._waiting or (is_ambiguous and self._expected.has_branches):
            self._waiting.append(key)
        else:
            prefers_text = is_ambiguous and not self._own.fits(value) and self._own.fits(text)
            self._emit(self._member(key, text if prefers_text else value))

    def finish(self) -> None:
        chosen = self._expected.choose(self._readings) if self._waiting else {}
        self._emit("".join(self._member(key, chosen[key]) for key in self._waiting))

    def _member(self, key: str, value: Any) -> str:
        separator, self._emitted = ", " * self._emitted, True
        return f"{separator}{dumps(key)}: {dumps(value)}"
