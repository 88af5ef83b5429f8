"""The body of a call in Qwen3.5's form: `<function=NAME>`, then `<parameter=KEY>VALUE</parameter>` for each argument.

It only looks like XML. Values are raw text, and models leave closing tags out.
"""

import json
from collections.abc import Callable
from typing import Any

from ovserve.chat.parsing.arguments import properties_of, typed, types_of
from ovserve.chat.parsing.reader import Reader, Reading

FUNCTION, END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
_LONGEST_NULL = len("null")


def clean_name(text: str) -> str:
    return text.strip(" \t\r\n>\"'")


def read_arguments(reader: Reader, schema: dict[str, Any], emit: Callable[[str], None]) -> Reading[bool]:
    """Emits them as a JSON object, all but its closing brace. False if the text ended in a value."""
    properties, seen, whole = properties_of(schema), list[str](), True
    emit("{")
    marker = yield from reader.until(str, _PARAMETER, END_FUNCTION, END_CALL, CALL)
    while marker == _PARAMETER:
        if key := clean_name((yield from reader.name(">")) or ""):
            emit(f"{', ' if seen else ''}{_dumps(key)}: ")
            seen.append(key)
            value = _Value(types_of(properties.get(key), schema), emit)
            yield from reader.skip("\n", "\r\n")
            whole = yield from _read_value(reader, value.add, [name for name in properties if name not in seen])
            value.finish()
        marker = yield from reader.until(str, _PARAMETER, END_FUNCTION, END_CALL, CALL)
    if marker in (CALL, END_CALL):
        reader.text = f"{marker}{reader.text}"
    return whole and marker is not None


def _read_value(reader: Reader, add: Callable[[str], None], unseen: list[str]) -> Reading[bool]:
    """A tag ends the value only if what follows it fits, since a value may well be a text about these tags."""
    while marker := (yield from reader.until(add, _END_PARAMETER, _PARAMETER, END_FUNCTION, END_CALL)):
        if marker == _PARAMETER:
            gap, ends = "", bool((yield from reader.peek(*(f"{name}>" for name in unseen))))
        else:
            gap = yield from reader.space()
            followers = {_END_PARAMETER: (_PARAMETER, END_FUNCTION, END_CALL), END_FUNCTION: (END_CALL,)}
            ends = bool((yield from reader.peek(*followers.get(marker, (CALL,))))) or _is_cut(
                reader, followers.get(marker, ())
            )
        if ends:
            reader.text = reader.text if marker == _END_PARAMETER else marker + reader.text
            return True
        add(marker + gap)
    return False


def _is_cut(reader: Reader, tags: tuple[str, ...]) -> bool:
    """Whether the reply has ended here, or within one of the tags."""
    return reader.ended and (not reader.text or any(tag.startswith(reader.text) for tag in tags))


class _Value:
    """A string is streamed. Anything else can be typed only when it is whole."""

    def __init__(self, types: set[str], emit: Callable[[str], None]) -> None:
        self._types, self._emit, self._held, self._streaming = types, emit, list[str](), False

    def add(self, text: str) -> None:
        self._held.append(text)
        if self._types - {"null"} != {"string"}:
            return
        # The line break before the closing tag is not part of the value.
        held = "".join(self._held)
        certain = held.removesuffix("\n")
        if self._streaming or "null" not in self._types or len(certain.strip()) > _LONGEST_NULL:
            self._emit(_dumps(certain)[self._streaming : -1])
            self._held, self._streaming = [held[len(certain) :]], True

    def finish(self) -> None:
        self._emit('"' if self._streaming else _dumps(typed("".join(self._held).removesuffix("\n"), self._types)))


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
