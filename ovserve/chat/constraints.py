"""Turns a response format and the tools into what an engine enforces."""

from typing import Any

from ovserve.chat.formats import write_grammar
from ovserve.chat.parsing.markup import END_THINK, THINK
from ovserve.chat.parsing.xml_calls import CALL
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import CallForm, ToolUse
from ovserve.engine.constraint import Constraint
from ovserve.errors import RequestError


class Constraints:
    def __init__(self, tokenizer: Tokenizer, form: CallForm, lacks: frozenset[str]) -> None:
        self._tokenizer, self._form, self._lacks = tokenizer, form, lacks

    def write(self, response_format: Any, tools: ToolUse, *, may_think: bool, thinking: bool) -> Constraint | None:
        added, encode = self._tokenizer.added, self._tokenizer.encode
        if not (written := write_grammar(response_format, tools, self._form, added)):
            return None
        if (field := written[1]) in self._lacks:
            raise RequestError(f"`{field}` can't be honoured on openvino-genai, which runs this model.", field)
        if not may_think:
            return Constraint(written[0])
        blank_lines = tuple(tokens[0] for text in ("\n", "\n\n") if len(tokens := encode(text)) == 1)
        unthinkable = (added[CALL],) if CALL in added else ()
        return Constraint(written[0], thinking, added[THINK], added.get(END_THINK), blank_lines, unthinkable)
