"""A call in the form of Qwen2 and Qwen3: `{"name": NAME, "arguments": {...}}`."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ovserve.chat.parsing.reader import Reader, Reading

_ARGUMENT_KEYS = ("arguments", "parameters")
_CLOSERS = {"{": "}", "[": "]"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_head(reader: Reader, read: list[str]) -> Reading[str | None]:
    """The name, if the call starts in the usual way, up to its object of arguments. `read` gets all that is read."""
    name = None
    for choices in (("{",), ('"name"',), (":",), ('"',), (), (",",), tuple(map(json.dumps, _ARGUMENT_KEYS)), (":",)):
        read.append((yield from reader.space()))
        read.append((yield from reader.skip(*choices)) if choices else (yield from reader.name('"')) or "")
        name = name if choices else read[-1][:-1]
        if not read[-1]:
            return None
    read.append((yield from reader.space()))
    return name if (yield from reader.peek("{")) else None


def stream_object(reader: Reader, emit: Callable[[str], None]) -> Reading[str]:
    """Emits it, with raw line breaks, Python's words and trailing commas put right. Gives the closers that it lacks."""
    closers, in_string, held = list[str](), False, ""
    while character := (yield from _next(reader)):
        if in_string:
            if character == "\\":
                escaped = yield from _next(reader)
                emit(
                    f"\\{escaped}"
                    if escaped and escaped in '"\\/bfnrtu'
                    else json.dumps(f"\\{escaped}", ensure_ascii=False)[1:-1]
                )
            else:
                emit(json.dumps(character)[1:-1] if character < " " else character)
                in_string = character != '"'
        elif character == "<":  # the closing tag has come early
            reader.text = character + reader.text
            break
        elif character == "," or character.isspace():
            held += character
        elif character in "}]":
            emit(closers.pop())
            held = ""
            if not closers:
                break
        else:
            reader.text = character + reader.text
            word = (yield from reader.skip(*_PYTHON_WORDS)) or reader.take(1)
            emit(held + _PYTHON_WORDS.get(word, word))
            held, in_string = "", word == '"'
            closers += _CLOSERS.get(word, "")
    return '"' * in_string + "".join(reversed(closers))


def parse_whole(text: str) -> tuple[str, dict[str, Any]] | None:
    """A call whose keys are in another order, that has no arguments, or that has them in a string."""
    with suppress(ValueError, RecursionError, AttributeError):
        call = json.loads(text, strict=False, parse_constant=str)
        arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
        arguments = json.loads(arguments, strict=False, parse_constant=str) if isinstance(arguments, str) else arguments
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            json.dumps([call["name"], arguments], ensure_ascii=False).encode()  # which a lone surrogate fails
            return call["name"], arguments
    return None


def _next(reader: Reader) -> Reading[str]:
    while not (reader.text or reader.ended):
        yield
    return reader.take(1)
