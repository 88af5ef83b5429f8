"""Turns a response format and the tools into what an engine enforces."""

import hashlib
import json
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ovserve import allowance
from ovserve.chat.formats import Format, SentFormat, Written, write_grammar
from ovserve.chat.grammars import trial
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse
from ovserve.engine.constraint import CALL, END_THINK, LARGEST, LIMITS, THINK, CallForm, Constraint, reason_in
from ovserve.errors import OverloadedError, RequestError
from ovserve.request import parse

_CACHE_BYTES, _LONGEST_REQUEST, _LONGEST_EBNF = 8 << 20, 2 << 20, 512 << 10
# A grammar of ours that is shorter than this is sure to compile soon, and in this much memory for each character.
_SHORT, _BYTES_FOR_A_CHARACTER = 32 << 10, 150
_TRIAL_SECONDS, _WAIT_SECONDS = 3, 30
# Grammars are written one at a time, which bounds their memory. Short ones don't wait for long ones.
_LANES, _PEAK_BYTES = (threading.Lock(), threading.Lock()), (16 << 20, 64 << 20)


class Constraints:
    def __init__(self, tokenizer: Tokenizer, form: CallForm, lacks: frozenset[str]) -> None:
        self._tokenizer, self._form, self._lark = tokenizer, form, "lark" not in lacks
        self._cache = LRUCache[bytes, Constraint](_CACHE_BYTES, lambda kept: 1024 + sys.getsizeof(kept.grammar))
        self._lock = threading.Lock()

    def write(
        self, response_format: Any, tools: ToolUse, *, may_think: bool, thinking: bool, salt: str = ""
    ) -> Constraint | None:
        wanted = parse({"response_format": response_format}, SentFormat).response_format if response_format else None
        if tools.required or (wanted and wanted.type == "text"):
            wanted = None
        if not (wanted or tools.required or tools.strict):
            return None
        held = {name: tools.schemas[name] if tools.required or name in tools.strict else 0 for name in tools.schemas}
        request = json.dumps([wanted and response_format, held, sorted(tools.strict), tools.required, tools.parallel])
        constraint = replace(self._remembered(request, salt, wanted, tools), salt=salt)
        allowance.spend(2 * len(constraint.grammar))
        added, encode = self._tokenizer.added, self._tokenizer.encode
        if not may_think or constraint.calls_only or (not thinking and self._starts_with_think(request, constraint)):
            return constraint
        return replace(
            constraint,
            thinking=thinking,
            opens=added[THINK],
            closes=added.get(END_THINK),
            blank_lines=tuple(tokens[0] for text in ("\n", "\n\n") if len(tokens := encode(text)) == 1),
            unthinkable=(added[CALL],) if CALL in added else (),
        )

    def _starts_with_think(self, request: str, constraint: Constraint) -> bool:
        """Whether the format names the tag, and its answer may start with it. Then that is not thinking."""
        if THINK not in request or constraint.field != "response_format" or '"json_' in request[:200].split(THINK)[0]:
            return False
        return not self._lark or _compiled(constraint.grammar).consume_tokens(list(THINK.encode()))

    def _remembered(self, request: str, salt: str, wanted: Format | None, tools: ToolUse) -> Constraint:
        field = "response_format" if wanted else "tools"
        if len(request) > _LONGEST_REQUEST:
            raise RequestError(
                f"What is to be enforced of `{field}` may be at most {_LONGEST_REQUEST >> 20} MiB.", field
            )
        key = hashlib.sha256(f"{salt!a}{request}".encode()).digest()
        if known := self._recall(key):
            return known
        lane = _LANES[len(request) > _SHORT]
        if not lane.acquire(timeout=_WAIT_SECONDS):
            raise OverloadedError("Too many large grammars are being prepared.")
        try:
            with allowance.borrowed(_PEAK_BYTES[len(request) > _SHORT]):
                write = partial(write_grammar, wanted, tools, self._form, lark=self._lark)
                constraint = self._recall(key) or self._checked(write())
        finally:
            lane.release()
        with self._lock:
            if self._cache.getsizeof(constraint) <= _CACHE_BYTES:
                self._cache[key] = constraint
        return constraint

    def _recall(self, key: bytes) -> Constraint | None:
        with self._lock:
            return self._cache.get(key)

    def _checked(self, written: Written) -> Constraint:
        text, field = written.text, written.field
        size = _BYTES_FOR_A_CHARACTER * len(text)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"`{field}` holds a lone surrogate, which is not valid Unicode.", field) from None
        if not self._lark:
            error = "it is too large for openvino-genai, which runs this model" * (len(text) > _LONGEST_EBNF)
        elif written.is_foreign or len(text) > _SHORT:
            error, size = _try_apart(text)
        else:
            error = _compiled(text).get_error()
        if error:
            raise RequestError(f"`{field}` can't be enforced: {reason_in(error)}.", field)
        return Constraint(
            text, calls_only=written.calls_only, size=size, field=field, form=self._form, tools=written.tools
        )


def _compiled(grammar: str) -> LLMatcher:
    return LLMatcher(
        LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LLParserLimits(**LIMITS)
    )


def _try_apart(grammar: str) -> tuple[str, int]:
    """The error, if there is one, and the memory that it takes."""
    order = json.dumps({"grammar": grammar, "limits": LIMITS, "bytes": LARGEST, "seconds": _TRIAL_SECONDS}).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-P", trial.__file__], input=order, capture_output=True, timeout=_WAIT_SECONDS
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        raise OverloadedError("The server is too busy to compile a grammar.") from error
    if done.returncode:
        return "it is nested too deeply", 0
    error_text, size = json.loads(done.stdout)
    return error_text, size
