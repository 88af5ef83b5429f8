"""The parts that chat formats write the grammars of their tool calls with."""

from collections.abc import Callable, Iterable

from ovserve.chat.grammars import patterns
from ovserve.chat.grammars.expressions import Expression, any_but, characters, choice, others, ranges_of, sequence
from ovserve.chat.grammars.nodes import OBJECT, Node
from ovserve.chat.grammars.schemas import Branch, Schema
from ovserve.chat.grammars.values import Grammar, Layout, Values

GAP = patterns.built_in(r"[ \t\r\n]{0,8}")


def diverging(texts: Iterable[str]) -> Expression:
    """Any text, up to the character which shows that it starts with none of these."""
    following: dict[str, str] = {}
    for text in texts:
        for length, character in enumerate(text):
            following[text[:length]] = following.get(text[:length], "") + character
    return choice(sequence(start, any_but(expected)) for start, expected in following.items())


def not_starting(opener: str) -> Expression:
    """As `diverging`, for an opener that may come after a `GAP`."""
    prose = characters(others([*patterns.SPACE, *ranges_of(opener[0])]))
    broken = [sequence(opener[:length], any_but(opener[length])) for length in range(1, len(opener))]
    return sequence(GAP, choice([prose, *broken]))


def json_arguments(schema: Schema, grammar: Grammar) -> Expression:
    """A call's arguments as one JSON object."""
    values = Values(schema, grammar)
    written = choice(values.object(each, closed=_is_closed(each)) for each in _branches(schema))
    values.finish()
    return written


def laid_out_arguments(values: Values, layout_for: Callable[[list[Branch]], Layout]) -> Expression:
    """A call's arguments, one after another in a notation of the format's own."""
    layout = layout_for(branches := _branches(values.schema))
    written = choice(values.members(each, layout, closed=_is_closed(each)) for each in branches)
    values.finish()
    return written


def _branches(schema: Schema) -> list[Branch]:
    """Arguments that are one of a few constants become a branch for each."""

    def constant(value: dict[str, object]) -> Branch:
        properties = {key: Node({"const": item}) for key, item in value.items()}
        return Branch(parts=(Node({"properties": properties, "required": list(value)}),))

    branches = schema.branches((OBJECT, schema.root))
    return [
        one for each in branches for one in ([each] if each.values is None else map(constant, each.values.values()))
    ]


def _is_closed(branch: Branch) -> bool:
    """Left open, an object lets a model invent arguments without end."""
    opening = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
    is_bare = len(branch.parts) == 1
    return not any(map(branch.each, opening)) and bool(is_bare or branch.each("properties") or branch.required)
