"""Writes the rules for the JSON values that a schema accepts."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.budget import TooComplex, WorkBudget
from ovserve.chat.grammars.expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Intersection,
    Ranges,
    Repeat,
    Rule,
    Rules,
    Sequence,
    Text,
    Unenforceable,
    characters,
    choice,
    intersection,
    lexeme,
    optional,
    others,
    ranges_of,
    repeat,
    sequence,
    without,
)
from ovserve.chat.grammars.nodes import NUMBERS
from ovserve.chat.grammars.numbers import multiples
from ovserve.chat.grammars.patterns import built_in
from ovserve.chat.grammars.schemas import Branch, Schema, Term, term_of

# Unbounded white space lets a model fill its whole reply with it.
SPACE = built_in(r"(?:[ \t]|\n[ \t]{0,40})?")
_COMMA, _COLON = lexeme(built_in(" ?,"), SPACE), lexeme(built_in(" ?:"), SPACE)
_ESCAPED = ranges_of('"\\' + "".join(map(chr, range(32))))
# Any escape is allowed, or else a model that begins to escape a letter could finish it only as a control character.
_CHARACTER = built_in(
    r'[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?:[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_MOST_UNIQUE, _MOST_KEY_PATTERNS, _MOST_COUNTED = 8, 4, 2000
MOST_STATES, MOST_WIDE = 1000, 128


@dataclass
class Grammar:
    """The rules of one request. A notation that `intersects` matches two expressions at once; others need states."""

    budget: WorkBudget
    intersects: bool
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        self.automaton = Automaton(self.budget)

    def schema(self, source: Any) -> Schema:
        return Schema(source, self.budget, self.automaton)

    def rule(self, body: Expression) -> Rule:
        self.budget.spend(60)
        self.rules[name := f"r{len(self.rules)}"] = body
        return Rule(name)

    def writable(self, strings: Expression) -> Expression:
        automaton = self.automaton
        if not (self.intersects or _is_simple(strings)):
            # openvino-genai takes minutes over a regex that can match in many ways, and an automaton has only one.
            strings = strings if isinstance(strings, Intersection) else Intersection(strings, ANY_TEXT, False)
            moves = map(automaton.moves, automaton.states(strings, MOST_STATES))
            if sum(any(map(is_wide, each.values())) for each in moves) > MOST_WIDE:
                raise Unenforceable
        with suppress(Unenforceable):
            return NOTHING if automaton.is_empty(strings) else strings
        return strings


@dataclass(frozen=True)
class Layout:
    """How an object's members are written."""

    member: Callable[[Expression, Term], Expression]  # from the keys that it may have
    separator: Expression
    keys: Expression = ANY_TEXT  # that it can hold, besides those that the schema names


class Values:
    def __init__(self, schema: Schema, grammar: Grammar) -> None:
        self.schema, self._grammar = schema, grammar
        self._rules: dict[Term, Rule] = {}
        self._unwritten: list[Term] = []
        self._layout = Layout(lambda keys, term: sequence(lexeme(_quoted(keys)), _COLON, self.rule(term)), _COMMA)

    def rule(self, term: Term) -> Rule:
        """Its body is written by `finish`."""
        if term not in self._rules:
            self._rules[term] = self._grammar.rule(NOTHING)
            self._unwritten.append(term)
        return self._rules[term]

    def finish(self) -> None:
        while self._unwritten:
            term = self._unwritten.pop()
            self._grammar.rules[self._rules[term].name] = self.of(self.schema.branches(term))

    def of(self, branches: list[Branch]) -> Expression:
        words, rest = list[Expression](), list[Expression]()
        for branch in branches:
            if branch.values is not None:
                self._grammar.budget.spend(4 * len(branch.values))
                for value in branch.values.values():
                    (rest if isinstance(value, list | dict) else words).append(_literal(value))
                continue
            kinds = branch.kinds
            words += [Text("null")] * ("null" in kinds) + [Text("true"), Text("false")] * ("boolean" in kinds)
            rest += [self._number(branch)] if kinds & NUMBERS else []
            rest += [self._string(branch)] if "string" in kinds else []
            rest += [self._array(branch)] if "array" in kinds else []
            rest += [self.object(branch)] if "object" in kinds else []
        return choice([lexeme(choice(words)), *rest])

    def strings(self, branch: Branch, within: Expression = ANY_TEXT) -> Expression:
        """Their own text, without quotes or escapes."""
        if "string" not in branch.kinds:
            return NOTHING
        if branch.values is not None:
            texts = (value for value in branch.values.values() if isinstance(value, str))
            matches = self._grammar.automaton.matches
            return choice(
                Text(text) for text in texts if within == ANY_TEXT or "<" not in text or matches(within, text)
            )
        demands, (least, most) = list(self.schema.patterns(branch)), branch.counts("Length")
        for keyword in ("maxLength", "minLength") if least or most is not None else ():
            lengths = repeat(ANY_CHARACTER, least, most)
            demands += [(part, keyword, lengths) for part, _ in branch.each(keyword)]
        found, applied = within, set[Expression]()
        for part, keyword, pattern in demands:
            with self.schema.trying(part, keyword):
                if pattern not in applied:
                    found = self._grammar.writable(intersection(found, pattern))
                    applied.add(pattern)
        return found

    def object(self, branch: Branch, *, closed: bool = False) -> Expression:
        members = self.members(branch, self._layout, closed=closed)
        return sequence(lexeme("{", SPACE), members, lexeme(SPACE, "}"))

    def members(self, branch: Branch, layout: Layout, *, closed: bool = False) -> Expression:
        """The keys that the schema names come in its order, and any others after them."""
        schema, rule, (least, most) = self.schema, self._grammar.rule, branch.counts("Properties")
        self._mark_unenforced(branch, "unevaluatedProperties")
        keys = dict(branch.keys)
        extra: Expression = NOTHING
        if not closed and (named := self._listed_keys(branch)) is not None:
            keys |= dict.fromkeys(named)
        elif not closed:
            extra = self._extra_member(branch, layout)
        if most is not None and extra == NOTHING and most >= len(keys):
            most = None
        # Keys that aren't named can't be told apart, so two of them may be the same one.
        if (extra != NOTHING and least > len(branch.required) + 1) or least * len(keys) > _MOST_COUNTED:
            self._mark_unenforced(branch, "minProperties")
            least = 1
        if most is not None and min(most, len(keys)) * len(keys) > _MOST_COUNTED:
            self._mark_unenforced(branch, "maxProperties")
            most = None
        counts = range(1 + max(1, min(len(keys), least if most is None else most)))

        def ending(count: int) -> Expression:
            room, lacking = None if most is None else most - count, max(0, least - count)
            if count:
                return repeat(sequence(layout.separator, extra), lacking, room) if lacking < 2 else NOTHING
            return _separated(extra, layout.separator, lacking, room)

        # Each is what may follow that many members.
        tails = [ending(count) for count in counts]
        for key in reversed(keys):
            member, following, tails = layout.member(Text(key), schema.member(branch, key)), tails, []
            for count in counts:
                after = following[min(count + 1, counts[-1])] if most is None or count < most else NOTHING
                present = sequence(layout.separator if count else EMPTY, member, after)
                tails.append(rule(present if key in branch.required else choice([present, following[count]])))
        return tails[0]

    def _mark_unenforced(self, branch: Branch, *keywords: str) -> None:
        for keyword in keywords:
            for part, value in branch.each(keyword):
                if keyword == "contains" or getattr(value, "keywords", value):
                    self.schema.mark_unenforced(part, keyword)

    def _names(self, branch: Branch) -> list[Branch]:
        return self.schema.branches(term_of(names for _, names in branch.each("propertyNames")))

    def _listed_keys(self, branch: Branch) -> list[str] | None:
        """Those of a record whose keys are an enum, if they are few enough to be treated as its properties."""
        names = self._names(branch)
        if any(each.values is None for each in names):
            return None
        keys = [key for each in names for key in (each.values or {}).values() if isinstance(key, str)]
        return keys if len(keys) <= _MOST_UNIQUE or branch.each("minProperties") else None

    def _extra_member(self, branch: Branch, layout: Layout) -> Expression:
        schema, patterns = self.schema, list[Expression]()
        for part, _ in branch.each("patternProperties"):
            with schema.trying(part, "patternProperties"):
                patterns += [pattern for pattern, _ in schema.key_patterns(part)]
        patterns, members = list(dict.fromkeys(patterns)), []
        if len(patterns) > _MOST_KEY_PATTERNS:
            self._mark_unenforced(branch, "patternProperties")
            return layout.member(self._other_keys(branch, layout), ())
        for matched in product((True, False), repeat=len(patterns)):
            answers = dict(zip(patterns, matched, strict=True))
            if not schema.branches(term := schema.members(branch, None, answers.__getitem__)):
                continue
            keys = self._other_keys(branch, layout)
            for part, _ in branch.each("patternProperties")[:1]:
                with schema.trying(part, "patternProperties"):
                    narrower = keys
                    for pattern, does in answers.items():
                        narrower = (intersection if does else without)(narrower, pattern)
                    keys = self._grammar.writable(narrower)
            members.append(layout.member(keys, term))
        return choice(members)

    def _other_keys(self, branch: Branch, layout: Layout) -> Expression:
        keys = choice(self.strings(each, layout.keys) for each in self._names(branch))
        with suppress(Unenforceable):
            return self._grammar.writable(without(keys, choice(map(Text, branch.keys))))
        return NOTHING

    def _string(self, branch: Branch) -> Expression:
        if any(self.schema.patterns(branch)):
            return lexeme(_quoted(self.strings(branch)))
        return lexeme('"', repeat(_CHARACTER, *branch.counts("Length")), '"')

    def _number(self, branch: Branch) -> Expression:
        numbers = branch.numbers
        if numbers.step and not (numbers.step == 1 and not numbers.fractional):
            with suppress(Unenforceable):
                rules = multiples(
                    numbers, name := self._grammar.rule(NOTHING).name, self._grammar.budget, self._grammar.automaton
                )
                self._grammar.rules |= rules
                return Rule(name)
            self._mark_unenforced(branch, "multipleOf")
        return lexeme(replace(numbers, step=None).spellings())

    def _array(self, branch: Branch) -> Expression:
        (least, most), fixed = branch.counts("Items"), branch.tuple_length
        self._mark_unenforced(branch, "contains", "unevaluatedItems")
        if least > _MOST_COUNTED * 50:
            raise TooComplex
        is_set = any(unique for _, unique in branch.each("uniqueItems")) and (most is None or most > 1)
        items = self._subsets(branch, least, most) if is_set and not fixed else None
        if is_set and items is None:
            self._mark_unenforced(branch, "uniqueItems")
        if items is None:
            rest, left = self.rule(branch.item(fixed)), (max(0, least - fixed), None if most is None else most - fixed)
            items = repeat(sequence(_COMMA, rest), *left) if fixed else _separated(rest, _COMMA, *left)
            for index in reversed(range(fixed)):
                item = sequence(_COMMA if index else EMPTY, self.rule(branch.item(index)), items)
                is_allowed = most is None or index < most
                items = self._grammar.rule(
                    choice([item if is_allowed else NOTHING, EMPTY if index >= least else NOTHING])
                )
        return sequence(lexeme("[", SPACE), items, lexeme(SPACE, "]"))

    def _subsets(self, branch: Branch, least: int, most: int | None) -> Expression | None:
        """A rule for each set of the items that have been used, if they are an enum and a small one."""
        options = self.schema.branches(branch.item(0))
        values = {key: value for option in options for key, value in (option.values or {}).items()}
        if any(option.values is None for option in options) or len(values) > _MOST_UNIQUE:
            return None
        items = [
            _literal(value) if isinstance(value, list | dict) else lexeme(_literal(value)) for value in values.values()
        ]
        rules: dict[int, Expression] = {}
        for used in reversed(range(1 << len(items))):
            has_room = most is None or used.bit_count() < most
            more = choice(sequence(item, rules[used | 1 << n]) for n, item in enumerate(items) if not used >> n & 1)
            more = sequence(_COMMA if used else EMPTY, more if has_room else NOTHING)
            rules[used] = self._grammar.rule(choice([more, EMPTY if used.bit_count() >= least else NOTHING]))
        return rules[0]


def _separated(item: Expression, separator: Expression, least: int, most: int | None) -> Expression:
    if most is not None and most < max(1, least):
        return NOTHING if least else EMPTY
    some = sequence(item, repeat(sequence(separator, item), max(0, least - 1), most and most - 1))
    return some if least else optional(some)


def _literal(value: Any) -> Expression:
    """A word, or else the lexemes of an array or object."""
    if not isinstance(value, list | dict):
        return Text(json.dumps(value, ensure_ascii=False))
    parts: list[Expression] = []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        parts += [_COMMA] * bool(parts) + [lexeme(_literal(key)), _COLON] * isinstance(value, dict)
        parts.append(_literal(item) if isinstance(item, list | dict) else lexeme(_literal(item)))
    opener, closer = "{}" if isinstance(value, dict) else "[]"
    return sequence(lexeme(opener, SPACE), *parts, lexeme(SPACE, closer))


def _quoted(strings: Expression) -> Expression:
    return sequence('"', repeat(_CHARACTER) if strings == ANY_TEXT else _escaped(strings, {}), '"')


def _escaped(strings: Expression, known: dict[Expression, Expression]) -> Expression:
    """Each character has one spelling, so that what holds for the text holds for its escapes too."""
    if strings not in known:
        match strings:
            case Text(text):
                found: Expression = Text(json.dumps(text, ensure_ascii=False)[1:-1])
            case Characters(ranges):
                special = characters(ranges, but=others(_ESCAPED))
                codes = [code for first, last in getattr(special, "ranges", ()) for code in range(first, last + 1)]
                escapes = choice(Text(json.dumps(chr(code))[2:-1]) for code in codes)
                found = choice([characters(ranges, but=_ESCAPED), sequence("\\", escapes)])
            case Sequence(items):
                found = sequence(*(_escaped(item, known) for item in items))
            case Choice(items):
                found = choice(_escaped(item, known) for item in items)
            case Repeat(item, least, most):
                found = repeat(_escaped(item, known), least, most)
            case _:
                assert isinstance(strings, Intersection)
                other = strings.other
                if strings.negated and isinstance(other, Sequence) and other.items[-1] == ANY_TEXT:
                    other = sequence(_escaped(sequence(*other.items[:-1]), known), ANY_TEXT)  # for `_open_ended`
                else:
                    other = _escaped(other, known)
                found = Intersection(_escaped(strings.item, known), other, strings.negated)
        known[strings] = found
    return known[strings]


def is_wide(ranges: Ranges) -> bool:
    """Whether it has most letters, so that much of a vocabulary must be tried wherever it stands."""
    return sum(max(0, min(last, ord("z")) - max(first, ord("a")) + 1) for first, last in ranges) > 13


def _is_simple(strings: Expression) -> bool:
    match strings:
        case Repeat(item):
            return isinstance(item, Characters | Text)
        case Choice(items):
            return all(isinstance(item, Text) for item in items)
    return isinstance(strings, Characters | Text)
