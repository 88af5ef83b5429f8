"""Qwen3-Coder's calls, which Qwen3.5 writes too: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...`."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ovserve.chat.formats.chatml import ChatML
from ovserve.chat.formats.xml_calls import END_FUNCTION, END_PARAMETER, END_VALUE, FUNCTION, PARAMETER
from ovserve.chat.grammars.calls import GAP, diverging, laid_out_arguments, not_starting
from ovserve.chat.grammars.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Choice,
    Expression,
    Lexeme,
    Text,
    characters,
    choice,
    lexeme,
    optional,
    ranges_of,
    sequence,
    without,
)
from ovserve.chat.grammars.patterns import built_in
from ovserve.chat.grammars.schemas import Branch, Schema, Term
from ovserve.chat.grammars.values import Grammar, Layout, Values

_RAW_TEXT = without(ANY_TEXT, sequence(optional(sequence(ANY_TEXT, "\n")), END_PARAMETER, ANY_TEXT))
_OTHER_KEY = built_in(r"[\w.$@-]{1,64}")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class Qwen3Coder(ChatML):
    body_start = FUNCTION

    def matches(self, template: str) -> bool:
        return self.call_start in template and FUNCTION in template

    def call_head(self, name: str) -> str:
        return f"{self.call_start}\n{FUNCTION}{name}>"

    def call_tail(self, schema: Schema, grammar: Grammar, *, forced: bool) -> Expression:
        values = Values(schema, grammar)
        members = laid_out_arguments(
            values, lambda roots: Layout(partial(_parameter, values, roots), EMPTY, _OTHER_KEY)
        )
        return sequence(lexeme("\n"), members, lexeme(f"{END_FUNCTION}\n{self.call_end}"))

    def lazy_head(self, name: str) -> Expression:
        return sequence(GAP, FUNCTION, f"{name}>")

    def other_heads(self, names: Collection[str]) -> Expression:
        return choice([not_starting(FUNCTION), sequence(GAP, FUNCTION, diverging(f"{name}>" for name in names))])


def _parameter(values: Values, roots: list[Branch], keys: Expression, term: Term) -> Expression:
    """A string is written as it is, and anything else as JSON.

    Of two lexemes the longer wins, so each scalar has its closing tag in its own, and text makes way for containers.
    """
    schema = values.schema
    branches = schema.branches(term)
    rivals = [term]
    if isinstance(keys, Text):
        rivals += [schema.member(root, keys.text) for root in roots if keys.text in root.keys]
    strings, spellings = choice(values.strings(branch, _RAW_TEXT) for branch in branches), list[Expression]()
    if strings != _RAW_TEXT or len(set(rivals)) > 1:
        kinds = {kind for rival in rivals for each in schema.branches(rival) for kind in each.kinds}
        if openers := "[" * ("array" in kinds) + "{" * ("object" in kinds):
            within = without(_RAW_TEXT, sequence(characters(ranges_of(openers)), ANY_TEXT))
            strings = choice(values.strings(branch, within) for branch in branches)
        # The template writes booleans and null as Python does, and so do the models that learnt from it.
        words = (lexeme(word) for word, value in _PYTHON_WORDS.items() if schema.fits(value, term))
        written = choice([*words, values.of(list(map(_untextual, branches)))])
        spellings += [
            lexeme(each.item, END_VALUE) if isinstance(each, Lexeme) else sequence(each, lexeme(END_VALUE))
            for each in (written.items if isinstance(written, Choice) else [written])
        ]
    spellings += lexeme(strings, END_VALUE), lexeme(END_VALUE[1:]) if schema.fits("", term) else NOTHING
    return sequence(lexeme(PARAMETER, keys, ">\n"), choice(spellings))


def _untextual(branch: Branch) -> Branch:
    values = branch.values and {key: value for key, value in branch.values.items() if not isinstance(value, str)}
    return replace(branch, kinds=branch.kinds - {"string"}, values=values)
