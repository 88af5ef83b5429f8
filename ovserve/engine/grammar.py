"""Holds a reply to a grammar, with llguidance. The model's thinking is left free."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ovserve.converters.manifest import TOKENIZER_JSON, Vocabulary
from ovserve.engine.constraint import Constraint
from ovserve.errors import EngineError, RequestError


class Grammars:
    """Compiles on a thread of its own, since the first grammar also has the whole vocabulary to index."""

    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        self._thread = ThreadPoolExecutor(1, "ovserve-grammar")

    def compile(self, constraint: Constraint) -> Future["Guide"]:
        return self._thread.submit(lambda: Guide(self._tokenizer, constraint, self._vocabulary))

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        definition = (self._folder / TOKENIZER_JSON).read_text(encoding="utf-8").lstrip()
        return LLTokenizer(definition, self._vocabulary.size, self._vocabulary.end_tokens or None)


class Guide:
    def __init__(self, tokenizer: LLTokenizer, constraint: Constraint, vocabulary: Vocabulary) -> None:
        self._matcher = LLMatcher(
            tokenizer, constraint.grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        if self._matcher.is_error():
            raise RequestError(f"The format can't be enforced: {self._matcher.get_error()}", "response_format")
        self._constraint, self._size, self._thinking = constraint, vocabulary.size, constraint.thinking
        # Tokens that the grammar doesn't see: one that starts the thinking, and the blank line after it.
        self._free: tuple[int, ...] = () if constraint.thinking or constraint.opens is None else (constraint.opens,)
        self._thoughts = np.ones(self._size, bool)
        self._thoughts[[*vocabulary.end_tokens, *constraint.unthinkable]] = False

    def allowed(self) -> np.ndarray:
        """The ids that may come next."""
        if self._thinking:
            return np.flatnonzero(self._thoughts)
        bits = np.unpackbits(
            np.frombuffer(self._matcher.compute_bitmask(), np.uint8), count=self._size, bitorder="little"
        )
        if self._matcher.is_error():
            raise EngineError(f"The format is too complex to enforce: {self._matcher.get_error()}")
        bits[list(self._free)] = 1
        return np.flatnonzero(bits.view(bool))

    def consume(self, token: int) -> None:
        free, self._free = self._free, ()
        if self._thinking:
            if token == self._constraint.closes:
                self._thinking, self._free = False, self._constraint.blank_lines
        elif token in free:
            self._thinking = token == self._constraint.opens
        else:
            self._matcher.consume_token(token)
