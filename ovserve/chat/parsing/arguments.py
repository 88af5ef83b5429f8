"""What a tool's schema expects of the values in a call."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.budget import TooComplex, WorkBudget
from ovserve.chat.grammars.nodes import KINDS, NUMBERS, OBJECT
from ovserve.chat.grammars.schemas import Branch, Schema, Term

T = TypeVar("T")
# Replies are parsed on the server's event loop.
_STEPS = 500_000
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


class Expected:
    """Any of some terms. A schema that is wrong, or too complex, expects nothing in particular."""

    def __init__(self, schema: Schema | None = None, terms: Iterable[Term] = ()) -> None:
        self._schema, self._terms = schema, list(dict.fromkeys(terms))
        self._inner: dict[str | int, Expected] = {}

    def _ask(self, question: Callable[[Schema], T], otherwise: T) -> T:
        try:
            return question(self._schema) if self._schema else otherwise
        except (TooComplex, RecursionError):
            return otherwise

    @cached_property
    def _branches(self) -> list[Branch]:
        return self._ask(lambda schema: [each for term in self._terms for each in schema.branches(term)], [])

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset[str]().union(*(branch.kinds for branch in self._branches)) or KINDS

    @cached_property
    def meant(self) -> frozenset[str]:
        """The kinds that it names or implies, which is none if it allows anything."""
        implied = (kind for each in self._branches for keyword, kind in _IMPLIED.items() if each.each(keyword))
        return self.kinds if self.kinds != KINDS else frozenset(implied)

    @property
    def is_number(self) -> bool:
        return bool(self.meant & NUMBERS)

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for branch in self._branches for key in branch.keys))

    def member(self, key: str) -> "Expected":
        def terms(schema: Schema) -> list[Term]:
            # A branch that says nothing of the key doesn't make it untyped.
            return [term for each in self._of("object") if (term := schema.member(each, key)) or key in each.keys]

        return self._inside(key, terms)

    def item(self, index: int) -> "Expected":
        index = min(index, max((branch.tuple_length for branch in self._branches), default=0))
        return self._inside(index, lambda _: [branch.item(index) for branch in self._of("array")])

    def fits(self, value: Any) -> bool:
        return self._ask(lambda schema: any(schema.fits(value, term) for term in self._terms), True)

    @property
    def has_branches(self) -> bool:
        return len(self._branches) > 1

    def choose(self, readings: Mapping[str, list[Any]]) -> dict[str, Any]:
        """One reading of each member, so that the object fits; the first ones, if none does."""

        def search(schema: Schema) -> dict[str, Any]:
            for branch in self._branches:
                chosen = {
                    key: next((one for one in values[:-1] if schema.fits(one, schema.member(branch, key))), values[-1])
                    for key, values in readings.items()
                }
                if schema.fits_branch(chosen, branch):
                    return chosen
            return first

        first = {key: values[0] for key, values in readings.items()}
        return self._ask(search, first)

    def _of(self, kind: str) -> list[Branch]:
        return [branch for branch in self._branches if kind in branch.kinds]

    def _inside(self, place: str | int, terms: Callable[[Schema], list[Term]]) -> "Expected":
        if place not in self._inner:
            self._inner[place] = Expected(self._schema, self._ask(terms, [])) if self._branches else ANY
        return self._inner[place]


ANY = Expected()


class ToolSchemas(dict[str, dict[str, Any]]):
    """Those of a request's tools, by name. Each is read when it is first called, once for all the replies."""

    def __init__(self, schemas: Mapping[str, dict[str, Any]]) -> None:
        super().__init__(schemas)
        self._expected: dict[str, Expected] = {}
        self._budget = WorkBudget(_STEPS)

    def expected(self, name: str) -> Expected:
        if name in self and name not in self._expected:
            schema = Schema(self[name], self._budget, Automaton(self._budget))
            self._expected[name] = Expected(schema, [(OBJECT, schema.root)])
        return self._expected.get(name, ANY)

    def resolve(self, name: str) -> str:
        """Models put a namespace before a name, or change its case."""
        if name in self:
            return name
        alike = [known for known in self if known.lower() == name.removeprefix("functions.").lower()]
        return alike[0] if len(alike) == 1 else name
