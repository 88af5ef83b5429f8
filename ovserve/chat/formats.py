"""Writes a response format, or a call that is required, as a grammar in llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from llguidance import LLMatcher, regex_to_lark
from msgspec import Struct

from ovserve.chat.parsing.arguments import alternatives, branches, listed, own_properties, types_of
from ovserve.chat.parsing.xml_calls import CALL, END_CALL
from ovserve.chat.tools import CallForm, ToolUse
from ovserve.errors import RequestError
from ovserve.request import parse

# Unbounded white space lets a model fill its whole reply with it.
_JSON_STYLE = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}", "coerce_one_of": True}
# Otherwise a model that begins to escape a letter can finish it only as a control character.
_JSON_STYLE |= {"json_allow_general_unicode_escapes": True}
_MAX_GRAMMAR_BYTES = 8 << 20


class _JsonSchema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: _JsonSchema | None = None
    schema: dict[str, Any] | None = None
    regex: str | None = None


class SentFormat(Struct):
    response_format: _Format | None = None


def write_grammar(
    response_format: Any, tools: ToolUse, form: CallForm, added: Mapping[str, int]
) -> tuple[str, str] | None:
    """The grammar, and the field that asks for it."""
    answer = (
        None if tools.required else _answer(parse({"response_format": response_format}, SentFormat).response_format)
    )
    if not (answer or tools.required):
        return None
    field, rules = "tool_choice" if tools.required else "response_format", [f"answer: {answer}"] * bool(answer)
    if tools.schemas:
        # A tag that is a token of its own can only be matched as that token.
        opener, closer = (f"<[{added[tag]}]>" if tag in added else json.dumps(tag) for tag in (CALL, END_CALL))
        write = _xml_call if form == "xml" else _json_call
        bodies = [f"body_{index}" for index in range(len(tools.schemas))]
        rules += ['calls: call ("\\n" call)*' if tools.parallel else "calls: call"]
        rules += [f'call: {opener} "\\n" ({" | ".join(bodies)}) "\\n" {closer}']
        rules += [rule for body, tool in zip(bodies, tools.schemas.items(), strict=True) for rule in write(body, *tool)]
        rules += ['text[lazy]: /(?s:.*)/ "\\n</parameter>\\n"'] * (form == "xml")
    starts = ["answer"] * bool(answer) + ["calls"] * bool(tools.schemas)
    grammar = "\n".join([f"start: {' | '.join(starts)}", *rules])
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        reason = (
            messages[0].split("): ", 1)[-1].split("\n   ")[0]
            if "regex" not in messages[0][:40]
            else "the regex is not valid"
        )
        raise RequestError(f"`{field}` can't be enforced: {reason[:300]}.", field)
    return grammar, field


def _answer(wanted: _Format | None) -> str | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "regex" and wanted.regex is not None:
        return f"/{regex_to_lark(wanted.regex, 'dw')}/"
    schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    if schema is None and wanted.type != "json_object":
        raise RequestError(f"`response_format` lacks its `{wanted.type}`.", "response_format")
    return _json({"type": "object"} if schema is None else schema, lenient=False)


def _json(schema: Any, *, lenient: bool = True) -> str:
    """A tool's schema was written for the tool, so what can't be enforced in it is let pass."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE | {'lenient': lenient}})}"


def _json_call(rule: str, name: str, schema: dict[str, Any]) -> list[str]:
    head = json.dumps(f'{{"name": "{name}", "arguments": ')
    # Left open, an object lets a model invent arguments without end.
    closed = {"additionalProperties": False} if "properties" in schema or not schema else {}
    return [f'{rule}: {head} {_json({"type": "object"} | closed | schema)} "}}"']


def _xml_call(rule: str, name: str, schema: dict[str, Any]) -> list[str]:
    """The arguments are those of one branch of the schema, in its order."""
    size = len(json.dumps(schema))
    if (ways := branches(schema)) is None or len(ways) * size > _MAX_GRAMMAR_BYTES:
        raise RequestError(f"The parameters of '{name}' have too many branches to be enforced.", "tools")
    objects = [parts for parts in ways if all("object" in listed(part.get("type", "object")) for part in parts)]
    choices = [_arguments(parts) for parts in objects or ways]
    # Each argument has a grammar of its own, with its own copy of the definitions.
    referring = sum("$ref" in json.dumps(value) for arguments in choices for value, _ in arguments.values())
    if referring * size > _MAX_GRAMMAR_BYTES:
        limit = f"{_MAX_GRAMMAR_BYTES >> 20} MiB"
        raise RequestError(f"The size of '{name}' times its arguments with a `$ref` may be at most {limit}.", "tools")

    def written(arguments: dict[str, tuple[Any, bool]]) -> str:
        return " ".join(
            f"({json.dumps(f'<parameter={key}>{chr(10)}')} {_xml_value(value, schema)}){'' if required else '?'}"
            for key, (value, required) in arguments.items()
        )

    head = json.dumps(f"<function={name}>\n")
    return [f"{rule}: " + " | ".join(f'{head} {written(arguments)} "</function>"' for arguments in choices)]


def _arguments(parts: list[dict[str, Any]]) -> dict[str, tuple[Any, bool]]:
    """The schema of each argument of a branch, and whether it is required. An inner part narrows an outer one."""
    required = dict.fromkeys(str(key) for part in parts for key in listed(part.get("required")))
    schemas: dict[str, dict[str, Any]] = {}
    for part in parts:
        for key, value in own_properties(part).items():
            schemas[key] = schemas.get(key, {}) | (value if isinstance(value, dict) else {})
    return {key: (schemas.get(key, {}), key in required) for key in schemas | required}


def _xml_value(schema: Any, root: dict[str, Any]) -> str:
    types, parts = types_of(schema, root), alternatives(schema, root)
    choices = [
        value
        for part in parts
        for value in ([part["const"]] if "const" in part else listed(part.get("enum")))
        if isinstance(value, str)
    ]
    is_free_text = any("string" in str(part.get("type")) and not {"enum", "const"} & part.keys() for part in parts)
    if is_free_text or not types:
        return "text"
    # The template writes booleans and null as Python does, and so do the models that learnt from it.
    choices += ["True", "False"] * ("boolean" in types and not any("enum" in part for part in parts)) + ["None"] * (
        "null" in types
    )
    spellings = list(map(json.dumps, choices))
    if types - {"string"}:
        shared = ("$defs", "definitions") if "$ref" in json.dumps(schema) else ()
        spellings.append(_json({key: root[key] for key in shared if key in root} | schema))
    return f'({" | ".join(spellings)}) "\\n</parameter>\\n"'
