"""The spellings of the numbers in a range, and of the multiples among them."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.effort import Effort
from ovserve.chat.grammars.expressions import (
    EMPTY,
    NOTHING,
    Expression,
    Rule,
    Rules,
    Text,
    Unenforceable,
    both,
    characters,
    choice,
    lexeme,
    optional,
    ranges_of,
    repeat,
    sequence,
)
from ovserve.chat.grammars.patterns import built_in

_PLACES, _SIGNIFICANT, _MOST_STATES = 20, 17, 3000
# Past this a float holds no exact multiples.
_EXACT = 10**15 - 1
_DIGIT = characters([(48, 57)])
_State = tuple[Expression, int, int | None]  # what may follow, the remainder, and the decimal places so far


def exactly(number: float) -> Fraction:
    """As it was written, and not as a float rounds it."""
    return Fraction(repr(number))


@dataclass(frozen=True)
class Numbers:
    whole: bool
    fractional: bool
    low: Fraction | None  # both are included
    high: Fraction | None
    step: Fraction | None

    def holds(self, number: float) -> bool:
        value = exactly(number)
        within = (self.low is None or value >= self.low) and (self.high is None or value <= self.high)
        return within and not (self.step and value % self.step)

    @property
    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        step = self.step or (None if self.fractional else 1)
        return (math.ceil(self.low / step) * step if step else self.low) > self.high

    def spellings(self) -> Expression:
        """With no regard to the step. Only a number without bounds may have an exponent."""
        low, high = self.low, self.high
        if self.is_empty:
            return NOTHING
        if self.step:
            low = low if low is None else max(low, min(Fraction(-_EXACT), high or Fraction(0)))
            high = high if high is None else min(high, max(Fraction(_EXACT), low or Fraction(0)))
        if low is None and high is None and not self.step and self.whole:
            return built_in(r"-?(?:0|[1-9]\d*)" + r"(?:\.\d+)?(?:[eE][+-]?\d\d?)?" * self.fractional)
        places = 0
        if self.fractional:
            narrow = low is not None and high is not None and 0 < high - low < Fraction(1, 10**_PLACES)
            places = _PLACES + (len(str(int(1 / (high - low)))) if narrow and low is not None and high else 0)
        first, last = low and math.ceil(low * 10**places), high and math.floor(high * 10**places)
        positive = _magnitudes(max(0, int(first or 0)), None if last is None else int(last), places)
        negative = _magnitudes(max(1, -int(last or 0)), None if first is None else -int(first), places)
        found = choice([positive, sequence("-", negative)])
        return found if self.whole else both(found, built_in(r"-?\d{1,9}\.\d{0,5}[1-9]\d*"))


def _magnitudes(low: int, high: int | None, places: int) -> Expression:
    """Both are in units of the last of the decimal places."""
    if high is not None and high < low:
        return NOTHING
    least, most = (len(str(bound).zfill(places + 1)) - places for bound in (low, low if high is None else high))
    first, last = str(low).zfill(places + 1), None if high is None else str(high).zfill(places + 1)
    if last and least == most:
        return _between(first, last, least)
    nonzero, fraction = characters([(49, 57)]), _any_digits(0, places)
    return choice(
        [
            _between(first, "9" * len(first), least),
            sequence(nonzero, repeat(_DIGIT, least, most - 2 if last else None), fraction),
            _between("1".ljust(len(last), "0"), last, most) if last else NOTHING,
        ]
    )


def _any_digits(whole: int, places: int, digit: Expression = _DIGIT) -> Expression:
    """`whole` digits are still to come before the point, or it is negative once the point has been written."""
    if whole < 0:
        return repeat(digit, 0, places)
    return sequence(repeat(digit, whole, whole), optional(sequence(".", repeat(digit, 1, places))))


def _between(low: str, high: str, whole: int, significant: int = 0) -> Expression:
    """Digits of the same length. Decimal places that are left out count as zeros."""
    places, may_end = len(low) - max(0, whole), whole <= 0 and not low.strip("0")
    if not low.strip("0") and not (high.strip("9") and high.strip("0")):
        return _any_digits(whole, places, _DIGIT if high.strip("0") else Text("0"))
    if significant > _SIGNIFICANT + 4:  # the rest of a bound is rounded inwards, which keeps the grammar shallow
        return _any_digits(whole, places, Text("0")) if not low.strip("0") else NOTHING
    first, last, count = int(low[0]), int(high[0]), len(low) - 1
    significant += bool(significant or first or (last and high.strip("9")))
    spans = [(first, first, low[1:], high[1:])]
    if first < last:
        zeros, nines = "0" * count, "9" * count
        spans = [(first, first, low[1:], nines), (first + 1, last - 1, zeros, nines), (last, last, zeros, high[1:])]
    digits = choice(
        sequence(characters([(48 + start, 48 + end)]), _between(bottom, top, whole - 1, significant))
        for start, end, bottom, top in spans
        if start <= end
    )
    digits = sequence("." * (whole == 0), digits)
    return optional(digits) if may_end else digits


def multiples(numbers: Numbers, name: str, effort: Effort, automaton: Automaton) -> Rules:
    """Rules that do the long division, of which `name` is the first. A regex for it would be enormous."""
    assert numbers.step
    places = next(count for count in range(400) if (numbers.step * 10**count).denominator == 1)
    if (divisor := int(numbers.step * 10**places)) > _MOST_STATES:
        raise Unenforceable
    start: _State = (numbers.spellings(), 0, None)
    names, pending, rules = {start: name}, [start], Rules()
    moves: dict[Expression, dict[str, Expression]] = {}
    while pending:
        rest, remainder, read = state = pending.pop()
        if rest not in moves:
            following = automaton.moves(rest).items()
            moves[rest] = {chr(c): after for after, spans in following for a, b in spans for c in range(a, b + 1)}
        targets: dict[_State, str] = {}
        for character, after in moves[rest].items():
            if not character.isdigit():
                target = (after, remainder, 0 if character == "." else None)
            elif read is None or read < places:
                target = (after, (remainder * 10 + int(character)) % divisor, None if read is None else read + 1)
            elif character == "0" and not remainder:
                target = (after, 0, read)
            else:
                continue
            targets[target] = targets.get(target, "") + character
            if target not in names:
                names[target] = f"{name}_{len(names)}"
                pending.append(target)
        effort.spend(250)
        if len(names) > _MOST_STATES:
            raise Unenforceable
        ends = automaton.may_end(rest) and not remainder * 10 ** (places - (read or 0)) % divisor
        steps = [sequence(lexeme(characters(ranges_of(text))), Rule(names[to])) for to, text in targets.items()]
        rules[names[state]] = choice([*steps, EMPTY if ends else NOTHING])
    return rules
