"""Writes the rules for what follows `<tool_call>`, in both forms."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ovserve.chat.grammars import patterns
from ovserve.chat.grammars.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Choice,
    Expression,
    Lexeme,
    Rule,
    Text,
    any_but,
    characters,
    choice,
    lexeme,
    optional,
    others,
    ranges_of,
    sequence,
    without,
)
from ovserve.chat.grammars.nodes import OBJECT, Node
from ovserve.chat.grammars.patterns import built_in
from ovserve.chat.grammars.schemas import Branch, Schema, Term
from ovserve.chat.grammars.values import Grammar, Layout, Values
from ovserve.common.constraint import END_CALL, CallForm

FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
END_VALUE = f"\n{END_PARAMETER}\n"
_RAW_TEXT = without(ANY_TEXT, sequence(optional(sequence(ANY_TEXT, "\n")), END_PARAMETER, ANY_TEXT))
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_GAP = built_in(r"[ \t\r\n]{0,8}")


def head(form: CallForm, name: str) -> str:
    """How a call that is required starts."""
    return f"\n{FUNCTION}{name}>" if form == "xml" else f'\n{{"name": "{name}"'


def free_head(form: CallForm, name: Expression) -> Expression:
    """How one starts that the model chose to make."""
    if form == "xml":
        return sequence(_GAP, FUNCTION, name)
    return sequence(_GAP, built_in(r"\{\{?"), _GAP, '"name"', _GAP, ":", _GAP, '"', name)


def anything_else(form: CallForm, names: Collection[str]) -> Expression:
    """Text up to the character that shows it to be no call of these tools. In JSON, the name must come first."""
    opener, closer = (FUNCTION, ">") if form == "xml" else ("{", '"')
    prose = characters(others([*patterns.SPACE, *ranges_of(opener[0])]))
    broken = [sequence(opener[:length], any_but(opener[length])) for length in range(1, len(opener))]
    starts: dict[str, str] = {}
    for name in names:
        for length, character in enumerate(name + closer):
            starts[name[:length]] = starts.get(name[:length], "") + character
    other_name = choice(sequence(start, any_but(following)) for start, following in starts.items())
    return choice([sequence(_GAP, choice([prose, *broken])), free_head(form, other_name)])


def arguments(form: CallForm, schema: Schema, grammar: Grammar, *, doubled: bool = False) -> Rule:
    """The rest of a call after its name. A JSON call that may be `doubled` may end as Qwen2.5's template shows it."""
    values, branches = Values(schema, grammar), _plain(schema.branches((OBJECT, schema.root)))
    if form == "xml":
        layout = Layout(partial(_parameter, values, branches), EMPTY, built_in(r"""[\w.$@-]{1,64}"""))
        members = choice(values.members(each, layout, closed=_is_closed(each)) for each in branches)
        body = sequence(lexeme("\n"), members, lexeme(f"{END_FUNCTION}\n{END_CALL}"))
    else:
        members = choice(values.object(each, closed=_is_closed(each)) for each in branches)
        body = sequence(lexeme(', "arguments": '), members, lexeme("}", optional(Text("}" * doubled)), f"\n{END_CALL}"))
    values.finish()
    return grammar.rule(body)


def _plain(branches: list[Branch]) -> list[Branch]:
    """Arguments that are one of a few constants become a branch for each."""

    def constant(value: dict[str, object]) -> Branch:
        properties = {key: Node({"const": item}) for key, item in value.items()}
        return Branch(parts=(Node({"properties": properties, "required": list(value)}),))

    return [
        one for each in branches for one in ([each] if each.values is None else map(constant, each.values.values()))
    ]


def _is_closed(branch: Branch) -> bool:
    """Left open, an object lets a model invent arguments without end."""
    opening = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
    is_bare = len(branch.parts) == 1
    return not any(map(branch.each, opening)) and bool(is_bare or branch.each("properties") or branch.required)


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
