"""Turns a response format and the tools into the constraint that an engine enforces for structured output."""

import hashlib
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec.structs import astuple

from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.grammars import trial
from ovserve.chat.response_format import ResponseFormat, SentResponseFormat, WrittenGrammar, write_grammar
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse
from ovserve.common import allowance
from ovserve.common.constraint import LARGEST, LIMITS, Constraint, reason_in
from ovserve.common.events import TokenEngine
from ovserve.common.request import parse
from ovserve.errors import OverloadedError, RequestError

_CACHE_BYTES, _LONGEST_REQUEST, _LONGEST_EBNF = 8 << 20, 2 << 20, 512 << 10
# A grammar of ours that is within these is sure to compile soon, and in this much memory for each character.
_SHORT, _FEW_RULES, _BYTES_FOR_A_CHARACTER = 32 << 10, 150, 150
# Bytes for writing a grammar, and for the process of a trial besides the grammar.
_LIGHT_BYTES, _HEAVY_BYTES, _PROCESS_BYTES = 4 << 20, 48 << 20, 12 << 20
_TRIALS = ((6 << 20, 0.2), (LARGEST, 3))  # bytes and seconds: an ordinary one, and then a heavy one
_WAIT_SECONDS = 20


class _Known(NamedTuple):
    constraint: Constraint
    starts_with_think: bool  # its response format names the start of thinking, and its answer may start with it


class Constraints:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, engine: TokenEngine) -> None:
        self._tokenizer, self._format, self._engine = tokenizer, chat_format, engine
        self._cache = LRUCache[bytes, _Known](_CACHE_BYTES, lambda kept: 1024 + sys.getsizeof(kept.constraint.grammar))
        self._lock, self._heavy_lock = threading.Lock(), threading.Lock()

    def write(
        self, response_format: Any, tools: ToolUse, *, may_think: bool, thinking: bool, salt: str = ""
    ) -> Constraint | None:
        sent = {"response_format": response_format}
        wanted = None if response_format is None else parse(sent, SentResponseFormat).response_format
        if tools.required or (wanted and wanted.type == "text"):
            wanted = None
        if not (wanted or tools.required or tools.strict):
            return None
        markers, call_start = self._format.thinking, self._format.call_start
        answer_start = "".join(markers.answer_starts[:1]) if may_think else ""
        constraint, starts_with_think = self._remembered(wanted, tools, answer_start, salt)
        allowance.spend(2 * len(constraint.grammar))
        added, encode = self._tokenizer.added, self._tokenizer.encode
        if not may_think or constraint.calls_only or (starts_with_think and not thinking):
            return replace(constraint, salt=salt)
        return replace(
            constraint,
            salt=salt,
            thinking=thinking,
            think_start=added[markers.start],
            think_end=added.get(markers.end),
            blank_lines=tuple(tokens[0] for text in markers.blank_lines if len(tokens := encode(text)) == 1),
            banned_in_thinking=(added[call_start],) if call_start in added else (),
        )

    @property
    def _lark(self) -> bool:
        """A worker says what it lacks only once it has loaded."""
        return "lark" not in self._engine.lacks

    def _remembered(self, wanted: ResponseFormat | None, tools: ToolUse, answer_start: str, salt: str) -> _Known:
        held = {name: tools.schemas[name] if tools.required or name in tools.strict else 0 for name in tools.schemas}
        request = [salt, answer_start, wanted, held, sorted(tools.strict), tools.required, tools.parallel]
        field = "response_format" if wanted else "tools"
        if len(text := json.dumps(request, default=astuple)) > _LONGEST_REQUEST:
            raise RequestError(
                f"What is to be enforced of `{field}` may be at most {_LONGEST_REQUEST >> 20} MiB.", field
            )
        key = hashlib.sha256(text.encode()).digest()
        with self._lock:
            if known := self._cache.get(key):
                return known
        with allowance.borrowed(_LIGHT_BYTES), ExitStack() as stack:
            on_heavy = cache(lambda: stack.enter_context(self._heavy()))
            written = write_grammar(
                wanted, tools, self._format, lark=self._lark, answer_start=answer_start, on_heavy=on_heavy
            )
            sources = (wanted.regex, wanted.grammar, wanted.choice) if wanted else ()
            names_think = any(self._format.thinking.start in str(source) for source in sources)
            known = self._checked(written, on_heavy, names_think=names_think)
        with self._lock, suppress(ValueError):  # it is too large to keep
            self._cache[key] = known
        return known

    @contextmanager
    def _heavy(self) -> Iterator[None]:
        """Large grammars are written one at a time, and ordinary ones don't wait for them."""
        with allowance.borrowed(_HEAVY_BYTES):
            if not self._heavy_lock.acquire(timeout=_WAIT_SECONDS):
                raise OverloadedError("Too many large grammars are being prepared; try again shortly.")
            try:
                yield
            finally:
                self._heavy_lock.release()

    def _checked(self, written: WrittenGrammar, on_heavy: Callable[[], None], *, names_think: bool) -> _Known:
        text, field = written.text, written.field
        size, may_start = _BYTES_FOR_A_CHARACTER * len(text), True
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"`{field}` holds a lone surrogate, which is not valid Unicode.", field) from None
        if not self._lark:
            error = "it is too large for openvino-genai, which runs this model" * (len(text) > _LONGEST_EBNF)
        elif written.is_foreign or names_think or len(text) > _SHORT or text.count("\n") > _FEW_RULES:
            error, size, may_start = _try_apart(text, self._format.thinking.start, on_heavy)
        else:
            matcher = LLMatcher(LLTokenizer("byte"), text, log_level=0, limits=LLParserLimits(**LIMITS))
            matcher.compute_bitmask()
            error = matcher.get_error()
        if error:
            raise RequestError(f"`{field}` can't be enforced: {reason_in(error)}.", field)
        trigger, markers = self._format.call_start if written.calls_only else "", self._format.markers
        constraint = Constraint(text, trigger=trigger, markers=markers, size=size, field=field, tools=written.tools)
        return _Known(constraint, names_think and may_start)


def _try_apart(grammar: str, prefix: str, on_heavy: Callable[[], None]) -> tuple[str, int, bool]:
    """The error if there is one, the memory that it takes, and whether its text may start with the prefix."""
    for most, seconds in _TRIALS:
        order = json.dumps({"grammar": grammar, "limits": LIMITS, "bytes": most, "seconds": seconds, "prefix": prefix})
        try:
            with allowance.borrowed(_PROCESS_BYTES + most):
                command = [sys.executable, "-P", trial.__file__]
                done = subprocess.run(command, input=order.encode(), capture_output=True, timeout=_WAIT_SECONDS)
        except (subprocess.TimeoutExpired, OSError) as failure:
            raise OverloadedError("The server is too busy to compile a grammar; try again shortly.") from failure
        if done.returncode:
            return "it is nested too deeply", 0, False
        error, size, may_start = json.loads(done.stdout)
        if error is not None:
            return error, size, may_start
        on_heavy()
    return "it takes too much memory or time to compile", 0, False
