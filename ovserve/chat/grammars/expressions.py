"""The parts of a grammar, in no notation. The functions that build them keep them flat and free of dead ends."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
Ranges = tuple[tuple[int, int], ...]


class Unenforceable(Exception):
    """It is valid, but no grammar of a bearable size says it."""


class Expression(Struct, frozen=True, cache_hash=True):
    pass


class Text(Expression, frozen=True):
    text: str


class Characters(Expression, frozen=True):
    ranges: Ranges  # sorted, apart, and with both ends included


class Sequence(Expression, frozen=True):
    items: tuple[Expression, ...]


class Choice(Expression, frozen=True):
    items: tuple[Expression, ...]


class Repeat(Expression, frozen=True):
    item: Expression
    least: int
    most: int | None


class Intersection(Expression, frozen=True):
    """What matches `item` and also `other`, or else if `negated` what doesn't match `other`."""

    item: Expression
    other: Expression
    negated: bool


class Lexeme(Expression, frozen=True):
    """It has no rules in it, and is matched in one piece. That is much faster than parsing each character."""

    item: Expression


class Rule(Expression, frozen=True):
    name: str


class Lark(Expression, frozen=True):
    """A client's own regex or grammar, which only llguidance reads."""

    source: str


Rules = dict[str, Expression]
EMPTY, NOTHING = Text(""), Choice(())


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return tuple(joined)


def others(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Every character but these. A surrogate is no character."""
    taken = merged([(-1, -1), *ranges, _SURROGATES, (LAST_CHARACTER + 1, LAST_CHARACTER + 1)])
    return tuple((taken[index - 1][1] + 1, taken[index][0] - 1) for index in range(1, len(taken)))


def ranges_of(text: str) -> Ranges:
    return merged((ord(character), ord(character)) for character in text)


def characters(ranges: Iterable[tuple[int, int]], but: Ranges = ()) -> Expression:
    return Characters(kept) if (kept := others([*others(ranges), *but])) else NOTHING


def any_but(text: str) -> Expression:
    return Characters(others(ranges_of(text)))


def sequence(*parts: Expression | str) -> Expression:
    items: list[Expression] = []
    for part in parts:
        if (item := Text(part) if isinstance(part, str) else part) == NOTHING:
            return NOTHING
        items += item.items if isinstance(item, Sequence) else [item] * (item != EMPTY)
    return Sequence(tuple(items)) if len(items) > 1 else items[0] if items else EMPTY


def choice(parts: Iterable[Expression]) -> Expression:
    items = tuple(
        dict.fromkeys(item for part in parts for item in (part.items if isinstance(part, Choice) else [part]))
    )
    return items[0] if len(items) == 1 else Choice(items)


def repeat(item: Expression, least: int = 0, most: int | None = None) -> Expression:
    if most is not None and most < least:
        return NOTHING
    if item in (NOTHING, EMPTY) or most == 0:
        return item if least else EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def optional(item: Expression) -> Expression:
    return repeat(item, 0, 1)


def intersection(item: Expression, other: Expression) -> Expression:
    if NOTHING in (item, other):
        return NOTHING
    return other if item == ANY_TEXT else item if other in (ANY_TEXT, item) else Intersection(item, other, False)


def without(item: Expression, other: Expression) -> Expression:
    if item == NOTHING or other == ANY_TEXT:
        return NOTHING
    return item if other == NOTHING else Intersection(item, other, True)


def lexeme(*parts: Expression | str) -> Expression:
    return item if (item := sequence(*parts)) in (NOTHING, EMPTY) else Lexeme(item)


ANY_CHARACTER = any_but("")
ANY_TEXT = repeat(ANY_CHARACTER)


def children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Sequence(items) | Choice(items):
            return items
        case Repeat(item) | Lexeme(item):
            return (item,)
        case Intersection(item, other):
            return item, other
    return ()


def rules_in(expression: Expression) -> Iterator[str]:
    if isinstance(expression, Rule):
        yield expression.name
    elif not isinstance(expression, Lexeme):
        for child in children(expression):
            yield from rules_in(child)


def pruned(start: Expression, rules: Rules) -> Rules:
    """The rules that `start` needs, and it as the first. A model would be stuck in one that can't end, so those go."""
    users, ending = defaultdict[str, list[str]](list), set[str]()

    def kept(expression: Expression) -> Expression:
        match expression:
            case Rule(name) if name not in ending:
                return NOTHING
            case Sequence(items):
                return sequence(*map(kept, items))
            case Choice(items):
                return choice(map(kept, items))
            case Repeat(item, least, most):
                return repeat(kept(item), least, most)
        return expression

    rules = _reached(start, rules.__getitem__)
    for name, body in rules.items():
        for used in rules_in(body):
            users[used].append(name)
    unsure = dict.fromkeys(rules)
    while unsure:
        if (name := unsure.popitem()[0]) not in ending and kept(rules[name]) != NOTHING:
            ending.add(name)
            unsure |= dict.fromkeys(users[name])
    return _reached(kept(start), lambda name: kept(rules[name]))


def _reached(start: Expression, body_of: Callable[[str], Expression]) -> Rules:
    reached, pending = {"start": start}, list(rules_in(start))
    while pending:
        if (name := pending.pop()) not in reached:
            reached[name] = body_of(name)
            pending += rules_in(reached[name])
    return reached
