"""Gives a tool's untyped argument the type that its schema asks for. Nothing that a model writes is ever evaluated."""

from contextlib import suppress
from typing import Any

import msgspec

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
            if str(part.get("$ref")).startswith("#"):
                target: Any = root
                for step in part["$ref"].split("/")[1:]:
                    target = (
                        target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
                    )
                pending.append(target)
    return list(found.values())


def properties_of(root: dict[str, Any]) -> dict[str, Any]:
    parts = [part.get("properties") for part in alternatives(root, root)]
    return {name: schema for part in parts if isinstance(part, dict) for name, schema in part.items()}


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
