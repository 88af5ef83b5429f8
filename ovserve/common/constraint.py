"""What an engine needs for structured output (guided decoding)."""

import re
from dataclasses import dataclass
from typing import Any

LARGEST = 48 << 20  # bytes of one compiled grammar
# llguidance's own. Its defaults refuse a large enum, many optional properties, and a long string with a pattern.
LIMITS: dict[str, Any] = {"verbose_errors": False, "initial_lexer_fuel": 5_000_000, "step_lexer_fuel": 500_000}
LIMITS |= {"max_items_in_row": 5_000, "step_max_items": 100_000}


@dataclass(frozen=True)
class Constraint:
    """A grammar for the answer, and the tokens that set the thinking apart from it."""

    grammar: str  # in llguidance's Lark, or in EBNF for an engine that lacks "lark"
    thinking: bool = False  # the prompt has begun it
    think_start: int | None = None
    think_end: int | None = None
    blank_lines: tuple[int, ...] = ()
    banned_in_thinking: tuple[int, ...] = ()  # they would end the thinking behind the grammar's back
    trigger: str = ""  # makes the grammar lazy: it holds what follows each of these, and all other text is free
    markers: tuple[str, ...] = ()  # the special tokens that the grammar sees as their text
    size: int = 0  # bytes of memory, once it is compiled
    salt: str = ""
    field: str = "response_format"  # of the request, for errors
    tools: frozenset[str] = frozenset()  # those whose arguments it holds to their schemas

    @property
    def calls_only(self) -> bool:
        """The answer is free, and the grammar holds only the tool calls in it."""
        return bool(self.trigger)


def reason_in(error: str) -> str:
    """llguidance's message, without the lines that it quotes from the grammar."""
    if found := re.search(r"regex parse error:.*?\nerror: ([^\n]*)", error, re.DOTALL):
        return f"the regex is not valid ({found[1]})"
    if error.startswith("NoExtension"):
        return "no text can follow what it has allowed so far"
    return re.sub(r"^(at \d+\(\d+\): )+", "", error).partition("\n")[0][:300].rstrip(".")
