"""Answers questions about an expression that has no rules, by its derivatives: what may follow each character."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

from ovserve.chat.grammars.budget import WorkBudget
from ovserve.chat.grammars.expressions import (
    ANY_TEXT,
    EMPTY,
    LAST_CHARACTER,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Intersection,
    Ranges,
    Repeat,
    Sequence,
    Text,
    Unenforceable,
    choice,
    intersection,
    merged,
    repeat,
    sequence,
    without,
)

_MOST_SEARCHED = 600


class Automaton:
    """Once its questions have had their share of the budget, each raises `Unenforceable`, and the rest can go on."""

    def __init__(self, budget: WorkBudget) -> None:
        self._budget, self._work = budget, budget.steps // 4
        self._after: dict[tuple[Expression, int], Expression] = {}

    def matches(self, expression: Expression, text: str) -> bool:
        for character in text:
            if (expression := self._derivative(expression, ord(character))) == NOTHING:
                return False
        return self.may_end(expression)

    def is_empty(self, *expressions: Expression) -> bool:
        """Whether no text matches them all."""
        if not isinstance(start := reduce(intersection, expressions, ANY_TEXT), Intersection):
            return start == NOTHING
        return not any(map(self.may_end, self.states(start, _MOST_SEARCHED)))

    def states(self, start: Expression, most: int) -> Iterator[Expression]:
        seen, pending = {start}, [start]
        while pending:
            yield (state := pending.pop())
            following = [after for after in self.moves(state) if after not in seen]
            seen.update(following)
            pending += following
            if len(seen) > most:
                raise Unenforceable

    def moves(self, state: Expression) -> dict[Expression, Ranges]:
        """The states after this one, and the characters that lead to each."""
        found = defaultdict[Expression, list[tuple[int, int]]](list)
        for first, end in pairwise(sorted({0, LAST_CHARACTER + 1, *self._edges(state)})):
            if (after := self._derivative(state, first)) != NOTHING:
                found[after].append((first, end - 1))
        return {after: merged(ranges) for after, ranges in found.items()}

    def may_end(self, expression: Expression) -> bool:
        self._spend()
        match expression:
            case Sequence(items):
                return all(map(self.may_end, items))
            case Choice(items):
                return any(map(self.may_end, items))
            case Repeat(item, least):
                return not least or self.may_end(item)
            case Intersection(item, other, negated):
                return self.may_end(item) and self.may_end(other) != negated
        return expression == EMPTY

    def _spend(self, steps: int = 1) -> None:
        self._work -= steps
        if self._work < 0:
            raise Unenforceable
        self._budget.spend(2 * steps)

    def _leading(self, items: tuple[Expression, ...]) -> Iterator[tuple[int, Expression]]:
        """The items of a sequence in which its first character may be."""
        for index, item in enumerate(items):
            yield index, item
            if not self.may_end(item):
                break

    def _edges(self, expression: Expression) -> set[int]:
        """Between two of these, all characters lead to the same state."""
        inner: list[Expression] = []
        match expression:
            case Text(text) if text:
                return {ord(text[0]), ord(text[0]) + 1}
            case Characters(ranges):
                return {edge for first, last in ranges for edge in (first, last + 1)}
            case Sequence(items):
                inner = [item for _, item in self._leading(items)]
            case Choice(items):
                inner = list(items)
            case Repeat(item):
                inner = [item]
            case Intersection(item, other):
                inner = [item, other]
        self._spend(len(inner))
        return set[int]().union(*map(self._edges, inner))

    def _derivative(self, expression: Expression, code: int) -> Expression:
        self._spend()
        if (key := (expression, code)) not in self._after:
            self._after[key] = self._derive(expression, code)
        return self._after[key]

    def _derive(self, expression: Expression, code: int) -> Expression:
        match expression:
            case Text(text) if text and ord(text[0]) == code:
                self._spend(len(text) >> 6)
                return Text(text[1:])
            case Characters(ranges):
                index = bisect_right(ranges, (code, LAST_CHARACTER))
                return EMPTY if index and code <= ranges[index - 1][1] else NOTHING
            case Sequence(items):
                self._spend(len(items) >> 2)
                leading = self._leading(items)
                return choice(sequence(self._derivative(item, code), *items[index + 1 :]) for index, item in leading)
            case Choice(items):
                return choice(self._derivative(item, code) for item in items)
            case Repeat(item, least, most):
                return sequence(self._derivative(item, code), repeat(item, max(0, least - 1), most and most - 1))
            case Intersection(item, other, negated) if (after := self._derivative(item, code)) != NOTHING:
                return (without if negated else intersection)(after, self._derivative(other, code))
        return NOTHING
