"""Writes a response format, and the calls that must follow their schemas, as one grammar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import is_lark_syntax
from msgspec import Meta, Struct

from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.grammars import notations
from ovserve.chat.grammars.budget import TooComplex, WorkBudget
from ovserve.chat.grammars.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Expression,
    Lark,
    Lexeme,
    Rule,
    Text,
    Unenforceable,
    choice,
    lexeme,
    optional,
    pruned,
    repeat,
    sequence,
    without,
)
from ovserve.chat.grammars.gbnf import GbnfError, read_gbnf
from ovserve.chat.grammars.patterns import PatternError, read_pattern, steps_to_read
from ovserve.chat.grammars.schemas import Schema
from ovserve.chat.grammars.values import Grammar, Values
from ovserve.chat.tools import ToolUse
from ovserve.errors import RequestError

_STEPS, _LONGEST_SOURCE = 3_000_000, 1 << 20
_Source = Annotated[str, Meta(max_length=_LONGEST_SOURCE)]


class _JsonSchema(Struct):
    schema: dict[str, Any] | bool
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex", "choice", "grammar"]
    json_schema: _JsonSchema | None = None
    schema: dict[str, Any] | bool | None = None
    strict: bool | None = None
    regex: _Source | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: _Source | None = None


class SentResponseFormat(Struct):
    response_format: ResponseFormat | None = None


@dataclass(frozen=True)
class WrittenGrammar:
    text: str
    field: str  # of the request
    calls_only: bool
    tools: frozenset[str]  # those whose arguments it holds to their schemas
    is_foreign: bool  # it has a part that the client wrote itself
    unenforced: tuple[str, ...]  # the places of the keywords that it doesn't enforce


def write_grammar(
    wanted: ResponseFormat | None,
    tools: ToolUse,
    chat_format: ChatFormat,
    *,
    lark: bool,
    answer_start: str = "",
    on_heavy: Callable[[], None] = lambda: None,
) -> WrittenGrammar:
    """With no response format and no call required, it is a lazy grammar, of what follows each start of a call."""
    writer = _Writer(tools, chat_format, Grammar(WorkBudget(_STEPS, on_heavy), intersects=lark))
    field = "tool_choice" if tools.required else "response_format" if wanted else "tools"
    with _explained(field):
        if tools.required:
            start = writer.calls()
        elif wanted:
            start = choice([sequence(lexeme(answer_start), writer.answer(wanted)), writer.calls()])
        else:
            start = writer.strict_calls()
        text = notations.write(start, writer.grammar)
    return WrittenGrammar(text, field, field == "tools", writer.held, writer.is_foreign, tuple(writer.unenforced))


@contextmanager
def _explained(field: str) -> Iterator[None]:
    try:
        yield
    except (TooComplex, Unenforceable, RecursionError):
        raise RequestError(
            f"`{field}` asks for a grammar that is too large or too complex to enforce.", field
        ) from None
    except (PatternError, GbnfError) as error:
        kind = "grammar" if isinstance(error, GbnfError) else "regex"
        raise RequestError(f"The {kind} in `{field}` is not valid: {str(error)[:300]}.", field) from None


class _Writer:
    def __init__(self, tools: ToolUse, chat_format: ChatFormat, grammar: Grammar) -> None:
        self._tools, self._format, self._lark = tools, chat_format, grammar.intersects
        self.grammar, self.is_foreign, self.unenforced = grammar, False, list[str]()
        self.held = frozenset(tools.schemas) if tools.required else tools.strict

    def answer(self, wanted: ResponseFormat) -> Expression:
        if wanted.type in ("json_object", "json_schema"):
            return self._json(wanted)
        if (source := getattr(wanted, wanted.type)) is None:
            raise RequestError(f"`response_format` lacks its `{wanted.type}`.", "response_format")
        if wanted.type == "choice":
            self.grammar.budget.spend(10 * len(source))
            found = lexeme(choice(map(Text, source)))
        else:
            self.is_foreign = True
            found = self._regex(source) if wanted.type == "regex" else self._own_grammar(source)
        if pruned(found, self.grammar.rules)["start"] == NOTHING:
            raise RequestError(f"No text matches the {wanted.type} in `response_format`.", "response_format")
        if self._tools.schemas and isinstance(found, Lexeme):
            # What starts as a call is read as one.
            heads = choice(Text(self._format.call_head(name)) for name in self._tools.schemas)
            with suppress(Unenforceable):
                narrower = without(found.item, sequence(heads, ANY_TEXT))
                return lexeme(narrower if self._lark else self.grammar.writable(narrower))
        return found

    def _regex(self, source: str) -> Expression:
        if self._lark:
            return lexeme(Lark(f"/{regex_to_lark(source, 'dw')}/") if source else EMPTY)
        self.grammar.budget.spend(steps_to_read(source))
        found, exact = read_pattern(source, whole=True)
        if not exact:
            raise RequestError("The regex in `response_format` has a part that can't be enforced.", "response_format")
        return lexeme(self.grammar.writable(found))

    def _own_grammar(self, source: str) -> Expression:
        if not is_lark_syntax(source):
            return read_gbnf(source, self.grammar)
        if not self._lark:
            raise RequestError("openvino-genai, which runs this model, takes GBNF and not Lark.", "response_format")
        return self.grammar.rule(Lark(f"%lark {{\n{source}\n}}"))

    def _json(self, wanted: ResponseFormat) -> Expression:
        source = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if source is None and wanted.type != "json_object":
            raise RequestError("`response_format` lacks its `json_schema`.", "response_format")
        schema = self.grammar.schema({"type": "object"} if source is None else source)
        start = (values := Values(schema, self.grammar)).rule((schema.root,))
        values.finish()
        strict = bool(wanted.strict or (wanted.json_schema and wanted.json_schema.strict))
        return self._checked(start, schema, "The schema in `response_format`", "response_format", strict=strict)

    def calls(self) -> Expression:
        """The whole reply. After the name of a tool that isn't held, all is as free as it is with no grammar."""
        heads = {name: self._format.call_head(name) for name in self._tools.schemas}
        held = choice(sequence(lexeme(heads[name]), self._arguments(name)) for name in heads if name in self.held)
        free = lexeme(choice(Text(heads[name]) for name in heads if name not in self.held), ANY_TEXT)
        if not self._tools.parallel or (separator := self._format.call_separator) is None:
            return choice([held, free])
        earlier = repeat(sequence(call := self.grammar.rule(held), lexeme(separator)))
        return sequence(earlier, choice([call, free]))

    def strict_calls(self) -> Expression:
        strict = [name for name in self._tools.schemas if name in self.held]
        held = (sequence(lexeme(self._format.lazy_head(name)), self._arguments(name)) for name in strict)
        # A token may run on past the end. openvino-genai sees to that itself.
        rest = ANY_TEXT if self._lark else EMPTY
        return choice([sequence(choice(held), optional(lexeme(rest))), lexeme(self._format.other_heads(strict), rest)])

    def _arguments(self, name: str) -> Expression:
        with _explained("tools"):
            schema = self.grammar.schema(self._tools.schemas[name])
            found = self.grammar.rule(self._format.call_tail(schema, self.grammar, forced=self._tools.required))
        return self._checked(
            found, schema, f"The schema of the tool '{name}'", "tools", strict=name in self._tools.strict
        )

    def _checked(self, start: Rule, schema: Schema, subject: str, field: str, *, strict: bool) -> Rule:
        if schema.invalid:
            raise RequestError(f"{subject} is not valid: {schema.invalid[0][:500]}.", field)
        if strict and schema.unenforced:
            place, keyword = next(iter(schema.unenforced.items()))
            where = "" if self._lark else " on openvino-genai"
            problem = f"`{keyword}` at {place[:300]} can't be enforced{where}"
            raise RequestError(f"{subject} is strict, but {problem}. Remove it, or turn `strict` off.", field)
        if pruned(start, self.grammar.rules)["start"] == NOTHING:
            raise RequestError(f"{subject} is unsatisfiable: no value fits it.", field)
        self.unenforced += schema.unenforced
        return start
