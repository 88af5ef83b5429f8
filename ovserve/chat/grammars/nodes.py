"""A JSON Schema's parts, each with its place, and with the keywords of every draft in the form of the latest."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

# A number is an integer or a fraction, so that each value has one kind.
NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
_TYPES = {kind: frozenset({kind}) for kind in KINDS - {"fraction"}} | {"number": NUMBERS}
_KIND_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}

_ONE = {"not", "if", "then", "else", "items", "additionalItems", "contains", "unevaluatedItems"}
_ONE |= {"additionalProperties", "propertyNames", "unevaluatedProperties"}
_MANY, _NAMED = ("allOf", "anyOf", "oneOf", "prefixItems"), ("properties", "patternProperties", "dependentSchemas")
_MOST_STEPS = 200
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = tuple(f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))


def kind_of(value: Any) -> str:
    return ("integer" if value.is_integer() else "fraction") if type(value) is float else _KIND_OF[type(value)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _object_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


_are_names = _list_of(lambda name: isinstance(name, str))
_KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_ONE, ("a schema", _is_schema)),
    **dict.fromkeys(_MANY, ("a list of schemas", _list_of(_is_schema))),
    **dict.fromkeys(_NAMED, ("an object of schemas", _object_of(_is_schema))),
    **dict.fromkeys(_BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(_COUNTS, ("a count", lambda value: _is_number(value) and value >= 0 and not value % 1)),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), ("a string", str.__instancecheck__)),
    **dict.fromkeys(("uniqueItems", "nullable"), ("true or false", bool.__instancecheck__)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "required": ("a list of names", _are_names),
    "dependentRequired": ("an object of lists of names", _object_of(_are_names)),
    "dependencies": ("an object", _object_of(lambda value: _is_schema(value) or _are_names(value))),
    "enum": ("a list", list.__instancecheck__),
    "const": ("a value", lambda _: True),
    "type": ("one or more of JSON's types", _list_of(lambda name: str(name).lower() in _TYPES)),
}


def _step(key: object) -> str:
    return str(key).replace("~", "~0").replace("/", "~1")


@dataclass
class Document:
    source: Any
    invalid: list[str] = field(default_factory=list)  # a sentence for each keyword that has been left out as such
    _nodes: dict[int, "Node"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.source = json.loads(json.dumps(self.source), parse_constant=str)  # a program's may hold tuples and NaN

    def node(self, source: Any, place: str) -> "Node":
        if isinstance(source, bool):
            return ANYTHING if source else NEVER
        if id(source) not in self._nodes:
            self._nodes[id(source)] = _Written(self, source, place)
        return self._nodes[id(source)]

    def find(self, reference: str) -> "Node | None":
        if not (reference == "#" or reference.startswith("#/")):
            base, _, pointer = reference.partition("#")
            if base and base == self.source.get("$id"):
                return self.find(f"#{pointer}")
            return self._names.get(reference)
        for pointer in (unquote(reference[1:]), reference[1:]):
            if _is_schema(target := _follow(self.source, pointer)):
                return self.node(target, f"#{pointer}")
        return None

    @cached_property
    def _names(self) -> dict[str, "Node"]:
        return {
            f"{mark}{source[keyword]}": self.node(source, place)
            for source, place in _objects(self.source, "#")
            for keyword, mark in (("$anchor", "#"), ("$id", ""))
            if isinstance(source.get(keyword), str)
        }


def _follow(source: Any, pointer: str) -> Any:
    """zod-to-json-schema doesn't escape the keys in a pointer, so a key may be several of its steps."""
    key = None
    for step in pointer.split("/", _MOST_STEPS)[1:]:
        key = step if key is None else f"{key}/{step}"
        if isinstance(source, list) and key.isdecimal() and len(key) < 9 and int(key) < len(source):
            source, key = source[int(key)], None
        elif isinstance(source, dict):
            for name in (key.replace("~1", "/").replace("~0", "~"), key):
                if name in source:
                    source, key = source[name], None
                    break
    return source if key is None else None


def _objects(source: Any, place: str) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(source, dict):
        yield source, place
    for key, item in source.items() if isinstance(source, dict) else enumerate(source):
        if isinstance(item, dict | list):
            yield from _objects(item, f"{place}/{_step(key)}")


class Node:
    """One that is derived from a keyword has that keyword's place as its `origin`."""

    place = "#"

    def __init__(self, keywords: dict[str, Any], origin: str = "") -> None:
        self.keywords, self.origin = keywords, origin

    def place_of(self, keyword: str) -> str:
        return self.origin or f"{self.place}/{keyword}"


ANYTHING, NEVER, OBJECT = Node({}), Node({"type": frozenset()}), Node({"type": frozenset({"object"})})


class _Written(Node):
    def __init__(self, document: Document, source: dict[str, Any], place: str) -> None:
        self._document, self._source, self.place, self.origin = document, source, place, ""

    @cached_property
    def keywords(self) -> dict[str, Any]:  # type: ignore[override]
        """Only those that assert something. They are read when they are needed, as most of a tool's never are."""
        keywords = {}
        for name, value in self._source.items():
            # Clients in typed languages send null for a keyword that they don't use.
            if name not in _KEYWORDS or (value is None and name != "const"):
                continue
            kind = "prefixItems" if name == "items" and isinstance(value, list) else name
            if name == "type" and isinstance(value, str):
                value = [value]
            elif name.startswith("exclusive") and isinstance(value, bool):
                bound = self._source.get(name.removeprefix("exclusive").lower())
                if (value := bound if value else None) is None:
                    continue
            if _KEYWORDS[kind][1](value):
                keywords[kind] = self._read(kind, value, self.place_of(name))
            else:
                shown = f", not {str(self._source[name])[:40]!r}"
                self._document.invalid.append(f"`{name}` at {self.place_of(name)} must be {_KEYWORDS[kind][0]}{shown}")
        rest = keywords.pop("additionalItems", None)
        if rest and isinstance(self._source.get("items"), list):
            keywords["items"] = rest
        return keywords

    def _read(self, name: str, value: Any, place: str) -> Any:
        node = self._document.node
        if name in _ONE:
            return node(value, place)
        if name in _MANY:
            return [node(item, f"{place}/{index}") for index, item in enumerate(value)]
        if name in (*_NAMED, "dependencies", "dependentRequired"):
            return {
                key: Node({"required": item}, place) if isinstance(item, list) else node(item, f"{place}/{_step(key)}")
                for key, item in value.items()
            }
        if name == "type":
            return frozenset().union(*(_TYPES[each.lower()] for each in value))
        return int(value) if name in _COUNTS else value
