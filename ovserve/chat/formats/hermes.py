"""Hermes' calls, which Qwen2 and Qwen3 write too: `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`."""

from collections.abc import Collection

from ovserve.chat.formats.chatml import ChatML
from ovserve.chat.grammars.calls import GAP, diverging, json_arguments, not_starting
from ovserve.chat.grammars.expressions import Expression, Text, choice, lexeme, optional, sequence
from ovserve.chat.grammars.patterns import built_in
from ovserve.chat.grammars.schemas import Schema
from ovserve.chat.grammars.values import Grammar

# Qwen2.5's template shows a call in doubled braces, and its models copy that.
_BEFORE_NAME = sequence(GAP, built_in(r"\{\{?"), GAP, '"name"', GAP, ":", GAP, '"')


class Hermes(ChatML):
    body_start = "{"

    def matches(self, template: str) -> bool:
        return self.call_start in template

    def call_head(self, name: str) -> str:
        return f'{self.call_start}\n{{"name": "{name}"'

    def call_tail(self, schema: Schema, grammar: Grammar, *, forced: bool) -> Expression:
        end = lexeme("}", optional(Text("" if forced else "}")), f"\n{self.call_end}")
        return sequence(lexeme(', "arguments": '), json_arguments(schema, grammar), end)

    def lazy_head(self, name: str) -> Expression:
        return sequence(_BEFORE_NAME, f'{name}"')

    def other_heads(self, names: Collection[str]) -> Expression:
        """A call can't escape its schema by putting its name last: once it has begun, the name must come first."""
        return choice([not_starting(self.body_start), sequence(_BEFORE_NAME, diverging(f'{name}"' for name in names))])
