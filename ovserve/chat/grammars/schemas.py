"""Resolves a schema's references and logic into branches: plain descriptions, of which a valid value fits one."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any

from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.budget import WorkBudget
from ovserve.chat.grammars.expressions import ANY_TEXT, Expression, Unenforceable, without
from ovserve.chat.grammars.negation import UNLIKE, negated
from ovserve.chat.grammars.nodes import ANYTHING, KINDS, NEVER, NUMBERS, Document, Node, kind_of
from ovserve.chat.grammars.numbers import Numbers, exactly
from ovserve.chat.grammars.patterns import PatternError, built_in, read_pattern, steps_to_read
from ovserve.chat.grammars.string_formats import FORMATS

Term = tuple[Node, ...]  # schemas that all hold
_MOST_BRANCHES, _DEEPEST_PROBE = 512, 3
_NO_COUNT = 1 << 24  # no reply is this long


@dataclass(frozen=True, eq=False)
class Branch:
    kinds: frozenset[str] = KINDS
    parts: Term = ()  # their own keywords all hold
    values: dict[Any, Any] | None = None  # the only ones, by `identity`

    def each(self, keyword: str) -> list[tuple[Node, Any]]:
        return [(part, part.keywords[keyword]) for part in self.parts if keyword in part.keywords]

    def counts(self, what: str) -> tuple[int, int | None]:
        most = min((count for _, count in self.each(f"max{what}")), default=_NO_COUNT)
        return max((count for _, count in self.each(f"min{what}")), default=0), most if most < _NO_COUNT else None

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for _, keys in self.each("required") for key in keys)

    @cached_property
    def keys(self) -> dict[str, None]:
        return dict.fromkeys(key for _, properties in self.each("properties") for key in properties) | self.required

    @cached_property
    def numbers(self) -> Numbers:
        def bounds(name: str, inwards: float) -> list[Fraction]:
            nearest = [math.nextafter(bound, inwards) for _, bound in self.each(f"exclusive{name.title()}")]
            return [exactly(bound) for bound in [*nearest, *(b for _, b in self.each(name))] if math.isfinite(bound)]

        steps = [exactly(step) for _, step in self.each("multipleOf")]
        steps += [Fraction(1)] * bool(steps and "fraction" not in self.kinds)
        return Numbers(
            *("integer" in self.kinds, "fraction" in self.kinds),
            *(max(bounds("minimum", math.inf), default=None), min(bounds("maximum", -math.inf), default=None)),
            reduce(lambda one, other: one * (other / one).numerator, steps) if steps else None,
        )

    @property
    def tuple_length(self) -> int:
        return max((len(items) for _, items in self.each("prefixItems")), default=0)

    def item(self, index: int) -> Term:
        def own(keywords: dict[str, Any]) -> Node:
            first = keywords.get("prefixItems", ())
            return first[index] if index < len(first) else keywords.get("items", ANYTHING)

        return term_of(own(part.keywords) for part in self.parts)


def term_of(nodes: Iterable[Node]) -> Term:
    return tuple(dict.fromkeys(node for node in nodes if node.keywords))


def identity(value: Any) -> Any:
    """Equal for values that JSON Schema takes to be equal, as 1 and 1.0 are, but not 1 and true."""
    return kind_of(value), json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value


class Schema:
    def __init__(self, source: Any, budget: WorkBudget, automaton: Automaton) -> None:
        self._document, self._budget, self._automaton = Document(source), budget, automaton
        self.root = self._document.node(self._document.source, "#")
        self.invalid = self._document.invalid
        self.unenforced: dict[str, str] = {}  # the keywords that can't be enforced, by their places
        self._branches: dict[Term, list[Branch]] = {}
        self._derived: dict[Any, Any] = {}
        self._probed: list[Term] = []

    def mark_unenforced(self, node: Node, keyword: str) -> None:
        place = node.place_of(keyword)
        self.unenforced[place] = place.rpartition("/")[2]

    @contextmanager
    def trying(self, node: Node, keyword: str) -> Iterator[None]:
        try:
            yield
        except Unenforceable:
            self.mark_unenforced(node, keyword)
        except PatternError as error:
            self.invalid.append(f"`{keyword}` at {node.place_of(keyword)} is not a valid regex, as {error}")

    def branches(self, term: Term) -> list[Branch]:
        if term not in self._branches:
            found = self._all([Branch()], term)
            self._branches[term] = [left for branch in found if (left := self._with_fitting_values(branch))]
        return self._branches[term]

    def fits(self, value: Any, term: Term) -> bool:
        """As far as it can be enforced."""
        return any(self.fits_branch(value, branch) for branch in self.branches(term))

    def member(self, branch: Branch, key: str) -> Term:
        self._budget.spend(8 + 3 * len(branch.parts))
        if not all(self.fits(key, (names,)) for _, names in branch.each("propertyNames")):
            return (NEVER,)
        return self.members(branch, key, lambda pattern: self._automaton.matches(pattern, key))

    def members(self, branch: Branch, key: str | None, matches: Callable[[Expression], bool]) -> Term:
        """What holds for the value of a key that is known by the patterns that it matches, and perhaps by name."""
        nodes = []
        for part in branch.parts:
            own = [named] if (named := part.keywords.get("properties", {}).get(key)) else []
            with self.trying(part, "patternProperties"):
                own += [node for pattern, node in self.key_patterns(part) if matches(pattern)]
                own = own or [part.keywords.get("additionalProperties", ANYTHING)]
            nodes += own
        return term_of(nodes)

    def key_patterns(self, part: Node) -> list[tuple[Expression, Node]]:
        read = [(self._pattern(text), node) for text, node in part.keywords.get("patternProperties", {}).items()]
        if not all(exact for (_, exact), _ in read):
            raise Unenforceable
        return [(pattern, node) for (pattern, _), node in read]

    def patterns(self, branch: Branch) -> Iterator[tuple[Node, str, Expression]]:
        """All that a string must match."""
        for part, text in branch.each("pattern"):
            with self.trying(part, "pattern"):
                pattern, exact = self._pattern(text)
                if not exact:
                    self.mark_unenforced(part, "pattern")
                yield part, "pattern", pattern
        for part, name in branch.each("format"):
            if text := FORMATS.get(name):
                yield part, "format", built_in(text)
            elif name in FORMATS:
                self.mark_unenforced(part, "format")
        for part, unlike in branch.each(UNLIKE):
            yield part, UNLIKE, without(ANY_TEXT, unlike)

    def _pattern(self, text: str) -> tuple[Expression, bool]:
        self._budget.spend(5 if text in self._derived else steps_to_read(text))
        return self._once(text, lambda: read_pattern(text))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """A recursive schema ends only if what is derived from it is the same each time."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _all(self, branches: list[Branch], nodes: Iterable[Node]) -> list[Branch]:
        for node in nodes:
            branches = [narrower for branch in branches for narrower in self._narrow(branch, node)]
        return branches

    def _narrow(self, branch: Branch, node: Node) -> list[Branch]:
        keywords = node.keywords
        self._budget.spend(20 + 2 * len(branch.parts) + len(keywords.get("properties", ())))
        if not keywords or node in branch.parts:
            return [branch]
        kinds, values = branch.kinds & keywords.get("type", KINDS), branch.values
        for name in ("enum", "const") if kinds else ():
            if name in keywords:
                listed = keywords[name] if name == "enum" else [keywords[name]]
                self._budget.spend(2 * len(listed))
                own = {identity(value): value for value in listed}
                values = own if values is None else {key: value for key, value in own.items() if key in values}
        kinds = kinds if values is None else kinds & {kind for kind, _ in values}
        found = [Branch(kinds, (*branch.parts, node), values)] if kinds else []
        # `oneOf` is last, as what the others say often tells its options apart.
        for name in sorted(keywords, key=lambda name: name == "oneOf"):
            with self.trying(node, name):
                wider = [narrower for each in found for narrower in self._apply(each, node, name)]
                if len(wider) > _MOST_BRANCHES and len(found) > 1:
                    raise Unenforceable
                found = wider
        is_nullable = keywords.get("nullable") and "null" in branch.kinds
        return [*found, replace(branch, kinds=frozenset({"null"}))] if is_nullable else found

    def _apply(self, branch: Branch, node: Node, name: str) -> list[Branch]:
        value, origin = node.keywords[name], node.place_of(name)
        match name:
            case "$ref" if target := self._document.find(value):
                return self._narrow(branch, target)
            case "$ref" if value.startswith("#"):
                self.invalid.append(f"`$ref` at {origin} points to {value[:200]}, where there is no schema")
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                raise Unenforceable
            case "allOf":
                return self._bounded(branch, value)
            case "anyOf":
                return [narrower for option in value for narrower in self._narrow(branch, option)]
            case "oneOf":
                return self._one_of(branch, node, value)
            case "not":
                return self._narrow(branch, self._not(value, origin))
            case "if" if {"then", "else"} & node.keywords.keys():
                then, otherwise = (node.keywords.get(outcome, ANYTHING) for outcome in ("then", "else"))
                return self._all([branch], (value, then)) + self._all([branch], (self._not(value, origin), otherwise))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return self._bounded(branch, self._once((node, name), lambda: _dependencies(value, origin)))
        return [branch]

    def _bounded(self, branch: Branch, nodes: list[Node]) -> list[Branch]:
        found = [branch]
        for node in nodes:
            several, found = len(found) > 1, self._all(found, [node])
            if several and len(found) > _MOST_BRANCHES:
                raise Unenforceable
        return found

    def _not(self, node: Node, origin: str) -> Node:
        return self._once((node, "not"), lambda: negated(node, origin, self._document.find, self._pattern))

    def _one_of(self, branch: Branch, node: Node, options: list[Node]) -> list[Branch]:
        plain = [self._narrow(branch, option) for option in options]
        every = [each for own in plain for each in own]
        if _are_told_apart(each.values for each in every):
            return every
        tags = ((self._values(each, key) for each in every) for key in every[0].required)
        if all(each.kinds == {"object"} for each in every) and any(map(_are_told_apart, tags)):
            return every
        with self.trying(node, "oneOf"):
            if len(every) > _MOST_BRANCHES // 8:
                raise Unenforceable
            return [
                alone
                for index, own in enumerate(plain)
                for each in own
                for alone in self._apart(each, options[:index] + options[index + 1 :], node.place_of("oneOf"))
            ]
        return every

    def _values(self, branch: Branch, key: str) -> dict[Any, Any] | None:
        own = self._probe(self.member(branch, key), list) if key in branch.required else None
        return own[0].values if own and len(own) == 1 else None

    def _probe(self, term: Term, examine: Callable[[list[Branch]], list[Branch]]) -> list[Branch] | None:
        """Looks into a value while its container is being resolved, which a recursive schema would do without end."""
        if term in self._probed or len(self._probed) >= _DEEPEST_PROBE:
            return None
        self._probed.append(term)
        try:
            return examine(self.branches(term))
        finally:
            self._probed.pop()

    def _apart(self, branch: Branch, others: list[Node], origin: str) -> list[Branch]:
        """What is left of a branch without the values that fit another option."""
        found = [branch]
        for other in others:
            found = [left for each in found for left in self._outside(each, other, origin)]
            if len(found := self._satisfiable(found)) > _MOST_BRANCHES // 8:
                raise Unenforceable
        return found

    def _outside(self, branch: Branch, other: Node, origin: str) -> list[Branch]:
        overlaps = self._satisfiable(self._narrow(branch, other))
        # Far simpler than a negation, and it loses only objects with a key that their own option doesn't name.
        if key := next((key for each in overlaps for key in each.required if key not in branch.keys), None):
            (branch,) = self._narrow(branch, self._once((key, "absent"), lambda: Node({"properties": {key: NEVER}})))
            overlaps = self._satisfiable(self._narrow(branch, other))
        return self._narrow(branch, self._not(other, origin)) if overlaps else [branch]

    def _satisfiable(self, branches: list[Branch]) -> list[Branch]:
        """Those that can't be shown to have no value."""
        return [branch for branch in branches if not self._is_empty(branch)]

    def _is_empty(self, branch: Branch) -> bool:
        def lacks(term: Term) -> bool:
            return self._probe(term, self._satisfiable) == []

        def has_none(kind: str) -> bool:
            if kind in NUMBERS:
                return branch.numbers.is_empty
            least, most = branch.counts({"string": "Length", "array": "Items"}.get(kind, "Properties"))
            if kind in ("null", "boolean") or (most is not None and least > most):
                return kind not in ("null", "boolean")
            if kind == "string":
                with suppress(Unenforceable):
                    return self._automaton.is_empty(*(pattern for *_, pattern in self.patterns(branch)))
            if kind == "array":
                return any(lacks(branch.item(index)) for index in range(min(least, branch.tuple_length + 1)))
            return kind == "object" and any(lacks(self.member(branch, key)) for key in branch.required)

        if branch.values is not None:
            return self._with_fitting_values(branch) is None
        return all(map(has_none, branch.kinds))

    def _with_fitting_values(self, branch: Branch) -> Branch | None:
        if branch.values is None:
            return branch
        values = {key: value for key, value in branch.values.items() if self.fits_branch(value, branch)}
        return Branch(frozenset(kind for kind, _ in values), branch.parts, values) if values else None

    def fits_branch(self, value: Any, branch: Branch) -> bool:
        self._budget.spend(8)
        if (kind := kind_of(value)) not in branch.kinds or not (
            branch.values is None or identity(value) in branch.values
        ):
            return False
        if kind in ("null", "boolean") or kind in NUMBERS:
            return kind not in NUMBERS or branch.numbers.holds(value)
        least, most = branch.counts({"string": "Length", "array": "Items", "object": "Properties"}[kind])
        if not least <= len(value) <= (len(value) if most is None else most):
            return False
        if kind == "string":
            for part, keyword, pattern in self.patterns(branch):
                with self.trying(part, keyword):
                    if not self._automaton.matches(pattern, value):
                        return False
            return True
        if kind == "array":
            if any(unique for _, unique in branch.each("uniqueItems")) and len(set(map(identity, value))) < len(value):
                return False
            return all(self.fits(item, branch.item(index)) for index, item in enumerate(value))
        is_whole = branch.required.keys() <= value.keys()
        return is_whole and all(self.fits(item, self.member(branch, key)) for key, item in value.items())


def _are_told_apart(choices: Iterable[dict[Any, Any] | None]) -> bool:
    seen = set[Any]()
    for values in choices:
        if values is None or not seen.isdisjoint(values):
            return False
        seen.update(values)
    return True


def _dependencies(needs: dict[str, Node], origin: str) -> list[Node]:
    def either(key: str, need: Node) -> list[Node]:
        present = {"type": frozenset({"object"}), "required": [key], "allOf": [need]}
        return [Node({"properties": {key: NEVER}}, origin), Node(present, origin)]

    return [Node({"anyOf": either(key, need)}, origin) for key, need in needs.items()]
