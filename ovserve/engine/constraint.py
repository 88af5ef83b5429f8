"""What an engine is told of a reply's required form."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constraint:
    """A grammar for the answer, and the tokens that set the thinking apart from it."""

    grammar: str  # in llguidance's Lark
    thinking: bool = False  # the prompt has begun it
    opens: int | None = None
    closes: int | None = None
    blank_lines: tuple[int, ...] = ()
    unthinkable: tuple[int, ...] = ()  # they would end the thinking behind the grammar's back
