"""Prints rules in llguidance's Lark, and in the EBNF that openvino-genai reads."""

import json
import os
from abc import ABC, abstractmethod
from itertools import groupby

from ovserve.chat.grammars.budget import TooComplex
from ovserve.chat.grammars.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Intersection,
    Lark,
    Lexeme,
    Repeat,
    Rule,
    Rules,
    Sequence,
    Text,
    Unenforceable,
    characters,
    choice,
    others,
    pruned,
    repeat,
    sequence,
)
from ovserve.chat.grammars.values import MOST_STATES, MOST_WIDE, Grammar, is_wide

_DEEPEST, _MANY_TEXTS, _BLOCK = 8, 32, 64
_NO_TEXT = r"/[^\s\S]/"


class _Printer(ABC):
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._lines, self._names = grammar, list[str](), dict[Expression, str]()

    @abstractmethod
    def _line(self, name: str, body: str) -> str: ...

    @abstractmethod
    def _atom(self, expression: Expression, in_lexeme: bool) -> str: ...

    def print(self, rules: Rules) -> str:
        for name, body in rules.items():
            self._define(name, self._text(body, False))
        return "\n".join(reversed(self._lines))

    def _define(self, name: str, body: str) -> None:
        self._grammar.budget.spend(len(body) >> 1)
        self._lines.append(self._line(name, body))

    def _named(self, expression: Expression, in_lexeme: bool) -> str:
        if (key := Lexeme(expression) if in_lexeme else expression) not in self._names:
            self._names[key] = name = f"{'T' if in_lexeme else 'p'}{len(self._names)}"
            self._define(name, self._text(expression, in_lexeme))
        return self._names[key]

    def _text(self, expression: Expression, in_lexeme: bool, depth: int = 0) -> str:
        self._grammar.budget.spend(3)
        if depth > _DEEPEST and isinstance(expression, Sequence | Choice | Repeat):
            return self._named(expression, in_lexeme)
        match expression:
            case Sequence(items):
                return " ".join(self._text(item, in_lexeme, depth + 1) for item in items)
            case Choice(items) if items:
                self._grammar.budget.spend(sum(len(item.text) >> 4 for item in items if isinstance(item, Text)))
                items = _factored(items) if in_lexeme else items
                return f"({' | '.join(self._text(item, in_lexeme, depth + 1) for item in items)})"
            case Repeat(item, least, most):
                sign = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most), f"{{{least},{most or ''}}}")
                inner = self._text(item, in_lexeme, depth + 1)
                return f"({inner}){sign}" if isinstance(item, Sequence | Repeat) else f"{inner}{sign}"
            case Lexeme(item):
                return self._named(item, True)
            case Rule(name):
                return name
        return self._atom(expression, in_lexeme)


def _factored(items: tuple[Expression, ...]) -> tuple[Expression, ...]:
    """Many texts become a tree of their prefixes, which is matched without trying each."""
    texts = sorted(item.text for item in items if isinstance(item, Text))
    if len(texts) < _MANY_TEXTS:
        return items
    groups = [list(group) for _, group in groupby(texts, lambda text: text[:1])]
    prefixes = [os.path.commonprefix(group) for group in groups]  # noqa: RUF071
    trees = (
        sequence(prefix, choice(Text(text[len(prefix) :]) for text in group))
        for prefix, group in zip(prefixes, groups, strict=True)
    )
    return (*trees, *(item for item in items if not isinstance(item, Text)))


def _class(expression: Characters, escape: str) -> str:
    def shown(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else escape.format(code)

    is_wide = len(rest := others(expression.ranges)) <= len(expression.ranges) and bool(rest) and rest[-1][1] < 0xD800
    spans = (shown(a) if a == b else f"{shown(a)}-{shown(b)}" for a, b in (rest if is_wide else expression.ranges))
    return f"[{'^' * is_wide}{''.join(spans)}]"


def _open_ended(expression: Expression) -> Expression:
    """Once any bytes may follow, llguidance sees at once that a negation has failed. With any text, it must search."""
    match expression:
        case Sequence((*start, last)):
            return sequence(*start, _open_ended(last))
        case Choice(items):
            return choice(map(_open_ended, items))
    return Lark(f"(~{_NO_TEXT})") if expression == ANY_TEXT else expression


def _in_blocks(item: Expression, least: int, most: int | None) -> Expression:
    """The same with only small counts. A large one makes openvino-genai take seconds, and slows each token."""
    block = repeat(item, _BLOCK, _BLOCK)

    def exactly(count: int) -> Expression:
        return sequence(repeat(block, count // _BLOCK, count // _BLOCK), repeat(item, count % _BLOCK, count % _BLOCK))

    if most is None:
        return sequence(exactly(least), repeat(item))
    blocks, rest = divmod(most - least, _BLOCK)
    fewer = sequence(repeat(block, 0, blocks - 1), repeat(item, 0, _BLOCK - 1)) if blocks else NOTHING
    return sequence(exactly(least), choice([fewer, sequence(exactly(blocks * _BLOCK), repeat(item, 0, rest))]))


class _LarkPrinter(_Printer):
    def _line(self, name: str, body: str) -> str:
        return f"{name}: {body}"

    def _atom(self, expression: Expression, in_lexeme: bool) -> str:
        match expression:
            case Text(text):
                return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
            case Characters():
                return "/" + _class(expression, r"\x{{{:x}}}") + "/"
            case Intersection(item, other, negated):
                other = _open_ended(other) if negated else other
                return f"({self._named(item, True)} & {'~' * negated}{self._named(other, True)})"
            case Lark(source):
                return source
        return _NO_TEXT


class _EbnfPrinter(_Printer):
    """openvino-genai compiles a grammar within a step, and tries the vocabulary at each wide class in it."""

    _wide = 0

    def _text(self, expression: Expression, in_lexeme: bool, depth: int = 0) -> str:
        match expression:
            case Repeat(item, least, most) if max(least, most or 0) > _BLOCK:
                return self._text(_in_blocks(item, least, most), in_lexeme, depth + 1)
            case Repeat(item, least, most) if max(least, most or 0) > 1:
                # A rule isn't copied for each count, unless it is only a class.
                self._count_wide(item, most or least)
                return f"{self._named(item, in_lexeme)}{{{least},{most or ''}}}"
        self._count_wide(expression, 1)
        return super()._text(expression, in_lexeme, depth)

    def _count_wide(self, expression: Expression, times: int) -> None:
        self._wide += times * (isinstance(expression, Characters) and is_wide(expression.ranges))
        if self._wide > 4 * MOST_WIDE:
            raise TooComplex

    def _line(self, name: str, body: str) -> str:
        return f"{'root' if name == 'start' else name} ::= {body}"

    def _atom(self, expression: Expression, in_lexeme: bool) -> str:
        match expression:
            case Text(text):
                return '"' + "".join(c if c >= " " and c not in '"\\' else f"\\u{ord(c):04x}" for c in text) + '"'
            case Characters():
                return _class(expression, r"\U{:08x}")
        assert isinstance(expression, Intersection)
        if expression not in self._names:
            self._names[expression] = f"s{len(self._names)}"
            for name, body in self._states(expression, self._names[expression]).items():
                self._define(self._names[expression] if name == "start" else name, self._text(body, False))
        return self._names[expression]

    def _states(self, start: Intersection, prefix: str) -> Rules:
        """This notation can't match two expressions at once, so each state of their automaton is a rule."""
        automaton, rules = self._grammar.automaton, Rules()
        names = {state: f"{prefix}_{number}" for number, state in enumerate(automaton.states(start, 4 * MOST_STATES))}
        for state, name in names.items():
            moves = automaton.moves(state)
            loop = repeat(characters(moves.pop(state, ())))
            onward = [sequence(characters(ranges), Rule(names[after])) for after, ranges in moves.items()]
            rules[name] = sequence(loop, choice([*onward, EMPTY if automaton.may_end(state) else NOTHING]))
        if (kept := pruned(Rule(names[start]), rules))["start"] == NOTHING:
            raise Unenforceable
        return kept


def write(start: Expression, grammar: Grammar) -> str:
    return (_LarkPrinter if grammar.intersects else _EbnfPrinter)(grammar).print(pruned(start, grammar.rules))
