"""A call in the form of Qwen2 and Qwen3: `{"name": NAME, "arguments": {...}}`."""

from typing import Any

from ovserve.chat.parsing.arguments import Schemas
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.values import dumps, repaired

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_HEAD = (("{{", "{"), ('"name"',), (":",), ('"',), (), (",",), tuple(map(dumps, _ARGUMENT_KEYS)), (":",))
Call = tuple[str, dict[str, Any]]


def read_head(reader: Reader) -> Reading[str | None]:
    """The name, if the call starts in the usual way, up to its object of arguments."""
    name = None
    for choices in _HEAD:
        if choices:
            yield from reader.space()
        if not (read := (yield from reader.skip(*choices)) if choices else (yield from reader.name('"'))):
            return None
        name = name if choices else read[:-1]
    yield from reader.space()
    return name if name and "\\" not in name and (yield from reader.peek("{")) else None


def calls_in(written: Any, tools: Schemas) -> list[Call]:
    """Its keys may be in another order, its arguments absent, in a string or beside the name, and it may be a list."""
    calls = []
    for call in written if isinstance(written, list) else [written]:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call["function"]
        if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"]):
            return []
        wanted = tools.wanted(name := tools.resolve(call["name"]))
        beside = {key: value for key, value in call.items() if key != "name" and key in wanted.keys}
        given = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), beside)
        if not isinstance(arguments := repaired(given if isinstance(given, str) else dumps(given), wanted), dict):
            return []
        calls.append((name, arguments))
    return calls
