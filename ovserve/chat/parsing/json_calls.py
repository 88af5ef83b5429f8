"""Parses calls that are written in JSON, as `{"name": NAME, "arguments": {...}}`."""

from typing import Any

from ovserve.chat.parsing.arguments import ANY, ToolSchemas
from ovserve.chat.parsing.calls import Call, CallSink, Emit
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.values import Closers, JsonRepair, decoded, dumps, repaired

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_HEAD = (("{{", "{"), ('"name"',), (":",), ('"',), (), (",",), tuple(map(dumps, _ARGUMENT_KEYS)), (":",))


def read_call(reader: Reader, calls: CallSink, closers: Closers = (), *, enforced: bool) -> Reading[bool]:
    """A call, or a list of them. False if it is neither; one that is cut off before its arguments is dropped."""
    before = len(reader.marked())
    if written := (yield from _read_head(reader)):
        return (yield from read_arguments(reader, calls, written, closers, enforced=enforced))
    reader.put_back(reader.marked()[before:])
    repair = JsonRepair(reader, (pieces := list[str]()).append, closers)
    yield from repair.value(ANY)
    if reader.drop_if_cut(not (repair.closed or reader.text)):
        return True
    return not repair.guessed and calls.add(calls_in(decoded("".join(pieces)), calls.tools, closers))


def read_arguments(
    reader: Reader, calls: CallSink, written_name: str, closers: Closers = (), *, enforced: bool
) -> Reading[bool]:
    """Makes a call of the object that comes next."""
    name = calls.tools.resolve(written_name)

    def read(emit: Emit, exact: bool) -> Reading[None]:
        return JsonRepair(reader, emit, closers).value(ANY if exact else calls.tools.expected(name))

    return calls.stream(name, read, enforced=enforced and written_name == name)


def _read_head(reader: Reader) -> Reading[str | None]:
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


def calls_in(written: Any, tools: ToolSchemas, closers: Closers = ()) -> list[Call]:
    """Its keys may be in another order, its arguments absent, in a string or beside the name, and it may be a list."""
    calls = []
    for call in written if isinstance(written, list) else [written]:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call["function"]
        if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"]):
            return []
        expected = tools.expected(name := tools.resolve(call["name"]))
        beside = {key: value for key, value in call.items() if key != "name" and key in expected.keys}
        given = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), beside)
        arguments = repaired(given if isinstance(given, str) else dumps(given), expected, closers)
        if not isinstance(arguments, dict):
            return []
        calls.append((name, arguments))
    return calls
