"""The spellings of the numbers in a range, and of the multiples among them."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from itertools import count

from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.budget import WorkBudget
from ovserve.chat.grammars.expressions import (
    EMPTY,
    NOTHING,
    Expression,
    Rule,
    Rules,
    Text,
    Unenforceable,
    characters,
    choice,
    intersection,
    lexeme,
    optional,
    ranges_of,
    repeat,
    sequence,
)
from ovserve.chat.grammars.patterns import built_in

_PLACES, _SIGNIFICANT, _MOST_DIVISOR, _MOST_STATES = 20, 17, 100, 5000
_DIGIT = characters([(48, 57)])
_Remainder = tuple[int, int]  # of the digits before the last zeros, and how many of those zeros there are
_State = tuple[Expression, _Remainder, int | None]  # what may follow, and the decimal places so far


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
            # A float holds 15 digits, and a longer number would be rounded to one that is no multiple.
            largest = Fraction(10**15 - 1, 10 ** _places_of(self.step))
            if (low or 0) < largest and (high or 0) > -largest:
                low, high = (
                    -largest if low is None else max(low, -largest),
                    largest if high is None else min(high, largest),
                )
            elif self.whole and self.fractional:
                return replace(self, fractional=False).spellings()
        if low is None and high is None and self.whole:
            return built_in(r"-?(?:0|[1-9]\d*)" + r"(?:\.\d+)?(?:[eE][+-]?\d\d?)?" * self.fractional)
        places = 0
        if self.fractional:
            narrow = low is not None and high is not None and 0 < high - low < Fraction(1, 10**_PLACES)
            places = _PLACES + (len(str(int(1 / (high - low)))) if narrow and low is not None and high else 0)
        first, last = low and math.ceil(low * 10**places), high and math.floor(high * 10**places)
        positive = _magnitudes(max(0, int(first or 0)), None if last is None else int(last), places)
        negative = _magnitudes(max(1, -int(last or 0)), None if first is None else -int(first), places)
        found = choice([positive, sequence("-", negative)])
        return found if self.whole else intersection(found, built_in(r"-?\d{1,9}\.\d{0,5}[1-9]\d*"))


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


def _places_of(step: Fraction) -> int:
    return next(places for places in count() if (step * 10**places).denominator == 1)


def multiples(numbers: Numbers, name: str, budget: WorkBudget, automaton: Automaton) -> Rules:
    """Rules that do the long division, of which `name` is the first. A regex for it would be enormous."""
    assert numbers.step
    places = _places_of(numbers.step)
    digits = str(int(numbers.step * 10**places))
    # Counting the zeros that a step ends in takes far fewer states than dividing by them.
    divisor, zeros = int(digits.rstrip("0")), len(digits) - len(digits.rstrip("0"))
    if divisor > _MOST_DIVISOR:
        raise Unenforceable
    exact = (0, zeros)

    def with_digit(remainder: _Remainder, digit: int) -> _Remainder:
        left, pending = remainder
        if digit:
            return (left * 10 ** (pending + 1) + digit) % divisor, 0
        return (left, pending + 1) if pending < zeros else (left * 10 % divisor, zeros)

    start: _State = (numbers.spellings(), exact, None)
    names, unwritten, rules = {start: name}, [start], Rules()
    moves: dict[Expression, dict[str, Expression]] = {}
    while unwritten:
        rest, remainder, read = state = unwritten.pop()
        if rest not in moves:
            following = automaton.moves(rest).items()
            moves[rest] = {chr(c): after for after, spans in following for a, b in spans for c in range(a, b + 1)}
        targets: dict[_State, str] = {}
        for character, after in moves[rest].items():
            if not character.isdigit():
                target = (after, remainder, 0 if character == "." else None)
            elif read is None or read < places:
                target = (after, with_digit(remainder, int(character)), None if read is None else read + 1)
            elif character == "0" and remainder == exact:
                target = (after, exact, read)
            else:
                continue
            targets[target] = targets.get(target, "") + character
            if target not in names:
                names[target] = f"{name}_{len(names)}"
                unwritten.append(target)
        budget.spend(250)
        if len(names) > _MOST_STATES:
            raise Unenforceable
        ends = automaton.may_end(rest) and reduce(with_digit, [0] * (places - (read or 0)), remainder) == exact
        steps = [sequence(lexeme(characters(ranges_of(text))), Rule(names[to])) for to, text in targets.items()]
        rules[names[state]] = choice([*steps, EMPTY if ends else NOTHING])
    return rules
