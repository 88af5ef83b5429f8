"""The schema of what a schema refuses, which `not`, `if` and `oneOf` need."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ovserve.chat.grammars.expressions import Expression, Text, Unenforceable, choice
from ovserve.chat.grammars.nodes import ANYTHING, KINDS, NEVER, NUMBERS, Node, kind_of
from ovserve.chat.grammars.string_formats import FORMATS

UNLIKE = "unlike"  # a keyword of our own: an expression that a string doesn't match
_Find = Callable[[str], Node | None]
_Read = Callable[[str], tuple[Expression, bool]]
_OBJECT, _ARRAY, _STRING = (frozenset({kind}) for kind in ("object", "array", "string"))
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: bound for bound, opposite in _OPPOSITES.items()}
_COUNTED = {"Length": _STRING, "Items": _ARRAY, "Properties": _OBJECT}


def negated(node: Node, origin: str, find: _Find, read_pattern: _Read) -> Node:
    """A value is refused if it breaks any one keyword. What is inside the node is negated only when it is reached."""
    if node.keywords.get("nullable"):
        raise Unenforceable
    ways = (way for name, value in node.keywords.items() for way in _breaches(name, value, origin, find, read_pattern))
    return Node({"anyOf": [Node(way, origin) for way in ways]}, origin)


def _breaches(name: str, value: Any, origin: str, find: _Find, read_pattern: _Read) -> Iterator[dict[str, Any]]:
    made = partial(Node, origin=origin)
    match name:
        case "type":
            yield {"type": KINDS - value}
        case "const" | "enum":
            yield from _other_values([value] if name == "const" else value)
        case "not":
            yield {"allOf": [value]}
        case "$ref" if target := find(value):
            yield {"not": target}
        case "allOf":
            yield from ({"not": part} for part in value)
        case "anyOf":
            yield {"allOf": [made({"not": part}) for part in value]}
        case "required":
            yield from ({"type": _OBJECT, "properties": {key: NEVER}} for key in value)
        case "properties":
            for key, part in value.items():
                yield {"type": _OBJECT, "required": [key], "properties": {key: made({"not": part})}}
        case _ if name in _OPPOSITES:
            yield {"type": NUMBERS, _OPPOSITES[name]: value}
        case _ if name[3:] in _COUNTED:
            if name.startswith("max"):
                yield {"type": _COUNTED[name[3:]], f"min{name[3:]}": value + 1}
            elif value:
                yield {"type": _COUNTED[name[3:]], f"max{name[3:]}": value - 1}
        case "pattern" if (read := read_pattern(value))[1]:
            yield {"type": _STRING, UNLIKE: read[0]}
        case "format" if value not in FORMATS:
            pass
        case _ if value is not False and not (isinstance(value, Node) and _is_anything(name, value)):
            raise Unenforceable


def _is_anything(name: str, node: Node) -> bool:
    return name not in ("if", "contains") and (node is ANYTHING or not node.keywords)


def _other_values(values: list[Any]) -> Iterator[dict[str, Any]]:
    if any(isinstance(value, list | dict) for value in values):
        raise Unenforceable
    yield {"type": _OBJECT | _ARRAY}
    yield {"enum": [word for word in (None, True, False) if not any(word is value for value in values)]}
    yield {"type": _STRING, UNLIKE: choice(Text(value) for value in values if isinstance(value, str))}
    numbers = sorted(value for value in values if kind_of(value) in NUMBERS)
    for low, high in zip([None, *numbers], [*numbers, None], strict=True):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        yield {"type": NUMBERS} | {name: bound for name, bound in bounds.items() if bound is not None}
