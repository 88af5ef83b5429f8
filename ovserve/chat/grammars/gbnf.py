"""Reads llama.cpp's GBNF, with llguidance's parser."""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from llguidance import gbnf_to_lark as gbnf

from ovserve.chat.grammars.expressions import (
    ANY_CHARACTER,
    Choice,
    Expression,
    Repeat,
    Rule,
    Sequence,
    Text,
    characters,
    children,
    choice,
    lexeme,
    others,
    repeat,
    rules_in,
    sequence,
)
from ovserve.chat.grammars.values import Grammar

_CHARACTER = re.compile(r"\\(?:x(\w\w)|u(\w{4})|U(\w{8})|(.))|(.)", re.DOTALL)
_MOST_INLINED, _MOST_REPEATS = 20_000, 100_000


class GbnfError(ValueError):
    pass


class _Parser(gbnf.GrammarParser):
    """The converter's own text drops the leading zeros of an escape, so texts and classes are read here."""

    def _parse_literal(self, pos: gbnf.Position) -> tuple[gbnf.ASTNode, gbnf.Position]:
        end = super()._parse_literal(pos)[1]
        return gbnf.LiteralNode("".join(map(_character, _CHARACTER.finditer(pos.text, pos.pos + 1, end.pos - 1)))), end

    def _parse_char_class(self, pos: gbnf.Position) -> tuple[gbnf.ASTNode, gbnf.Position]:
        end = super()._parse_char_class(pos)[1]
        return gbnf.RegexNode(pos.text[pos.pos : end.pos]), end


def read_gbnf(source: str, grammar: Grammar) -> Expression:
    """A rule that doesn't recur is put in its users' place, since a lexeme is matched exactly only within itself."""
    grammar.budget.spend(8 * len(source))
    try:
        bodies = {name: _expression(rule.alternatives) for name, rule in _Parser().parse(source).items()}
    except (gbnf.GbnfToLarkError, IndexError, ValueError) as error:
        raise GbnfError(str(error)) from error
    uses = {name: list(rules_in(body)) for name, body in bodies.items()}
    if absent := [name for names in (["root"], *uses.values()) for name in names if name not in bodies]:
        raise GbnfError(f"it has no rule `{absent[0]}`")
    order, known, sizes = TopologicalSorter(uses), dict[str, Expression](), dict[str, int]()
    with suppress(CycleError):  # it still gives the rules that lead to no cycle
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            size = _size(bodies[name]) + sum(sizes.get(used, _MOST_INLINED) for used in uses[name])
            if size < _MOST_INLINED:
                grammar.budget.spend(size)
                known[name], sizes[name] = _substituted(bodies[name], known), size
        order.done(*ready)
    recurring = {name: grammar.rule(Text("")) for name in bodies if name not in known}
    known |= recurring
    for name, rule in recurring.items():
        grammar.budget.spend(sum(sizes.get(used, 1) for used in uses[name]))
        grammar.rules[rule.name] = _with_lexemes(_substituted(bodies[name], known), grammar)
    return recurring.get("root") or _lexeme(known["root"], grammar)


def _size(expression: Expression) -> int:
    return 1 + sum(map(_size, children(expression)))


def _character(found: re.Match[str]) -> str:
    if digits := found[1] or found[2] or found[3]:
        return chr(int(digits, 16))
    return found[5] or {"n": "\n", "r": "\r", "t": "\t"}.get(found[4], found[4])


def _expression(node: gbnf.ASTNode) -> Expression:
    match node:
        case gbnf.LiteralNode(text):
            return Text(text)
        case gbnf.RegexNode(text):
            return ANY_CHARACTER if text == "." else _class(text[1:-1])
        case gbnf.RuleRefNode(name):
            return Rule(name)
        case gbnf.RepetitionNode(item, least, most):
            if max(least, most or 0) > _MOST_REPEATS:
                raise ValueError(f"a count may be at most {_MOST_REPEATS}")
            return repeat(_expression(item), least, most)
        case gbnf.AlternativeNode(options):
            return choice(map(_expression, options))
    return sequence(*map(_expression, node.children()))


def _class(text: str) -> Expression:
    members, ranges = list(_CHARACTER.finditer(text, text.startswith("^")))[::-1], []
    while members:
        first = last = ord(_character(members.pop()))
        if len(members) > 1 and members[-1][0] == "-":
            members.pop()
            last = ord(_character(members.pop()))
        ranges += [(first, last)] * (first <= last)
    return characters(others(ranges) if text.startswith("^") else ranges)


def _substituted(expression: Expression, known: dict[str, Expression]) -> Expression:
    match expression:
        case Rule(name):
            return known[name]
        case Sequence(items):
            return sequence(*(_substituted(item, known) for item in items))
        case Choice(items):
            return choice(_substituted(item, known) for item in items)
        case Repeat(item, least, most):
            return repeat(_substituted(item, known), least, most)
    return expression


def _lexeme(expression: Expression, grammar: Grammar) -> Expression:
    return lexeme(expression if grammar.intersects else grammar.writable(expression))


def _with_lexemes(expression: Expression, grammar: Grammar) -> Expression:
    """Each longest run that has no rule in it becomes one."""
    grammar.budget.spend(20)
    if not any(rules_in(expression)):
        return _lexeme(expression, grammar)
    match expression:
        case Sequence(items):
            runs = groupby(items, lambda item: any(rules_in(item)))
            parts = (part for has_rule, run in runs for part in (run if has_rule else [sequence(*run)]))
            return sequence(*(_with_lexemes(part, grammar) for part in parts))
        case Choice(items):
            return choice(_with_lexemes(item, grammar) for item in items)
        case Repeat(item, least, most):
            return repeat(_with_lexemes(item, grammar), least, most)
    return expression
