"""Gives a tool's untyped argument the type that its schema asks for. Nothing that a model writes is ever evaluated."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec

_MOST_WORK = 100_000
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or is combined from."""
    found: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            pending += [item for key in ("anyOf", "oneOf", "allOf") for item in listed(part.get(key))]
            pending.append(_referred(part, root))
    return list(found.values())


def branches(root: dict[str, Any]) -> list[list[dict[str, Any]]] | None:
    """Each way of satisfying a schema, as the parts that then all hold, outermost first. None if there are too many."""
    found, work = [], 0
    pending: list[tuple[list[dict[str, Any]], list[Any]]] = [([], [root])]
    while pending:
        parts, unread = pending.pop()
        if not unread:
            found.append(parts)
            continue
        part, *rest = unread
        if (work := work + (len(parts) + len(unread)) * (len(part) if isinstance(part, tuple) else 1)) > _MOST_WORK:
            return None
        if isinstance(part, tuple):  # a choice
            pending += [(parts, [option, *rest]) for option in reversed(part)]
        elif isinstance(part, dict) and all(part is not other for other in parts):
            choices = [tuple(listed(part[key])) for key in ("anyOf", "oneOf") if part.get(key)]
            pending.append(([*parts, part], [_referred(part, root), *listed(part.get("allOf")), *choices, *rest]))
        else:
            pending.append((parts, rest))
    return found


def properties_of(root: dict[str, Any]) -> dict[str, Any]:
    """Those of every branch."""
    found = defaultdict[str, list[Any]](list)
    for part in alternatives(root, root):
        for name, schema in own_properties(part).items():
            found[name].append(schema)
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in found.items()}


def own_properties(part: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := part.get("properties"), dict) else {}


def _referred(part: dict[str, Any], root: dict[str, Any]) -> Any:
    if not str(part.get("$ref")).startswith("#"):
        return None
    target: Any = root
    for step in part["$ref"].split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def types_of(schema: Any, root: dict[str, Any]) -> set[str]:
    """Empty if the schema doesn't say."""
    types = set()
    for part in alternatives(schema, root):
        values = [*listed(part.get("enum")), *([part["const"]] if "const" in part else [])]
        types |= {str(name).lower() for name in listed(part.get("type"))} | set(map(_type_of, values))
        types |= {name for key, name in (("properties", "object"), ("items", "array")) if key in part}
        types |= {"null"} if part.get("nullable") and types else set()
    return types


def typed(text: str, types: set[str]) -> Any:
    """A value that fits none of the types stays text, for the tool to refuse."""
    word = text.strip()
    with suppress(msgspec.DecodeError, RecursionError):
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else msgspec.json.decode(word)
        if isinstance(value, float) and value.is_integer() and types & {"integer", "number"} == {"integer"}:
            return int(value)
        fits = {"integer", "number"} if type(value) is int else {_type_of(value)}
        if "string" in types:
            return value if fits & types - {"string"} else text
        if isinstance(value, str):  # as in "5"
            return typed(value, types) if types else text
        return value
    return int(word) if types & {"integer", "number"} and "string" not in types and _is_padded(word) else text


def _is_padded(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 100


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
