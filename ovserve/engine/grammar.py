"""Structured output: compiles and caches the grammars of an engine's sequences, within a memory budget."""

import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ovserve.common.constraint import LARGEST, LIMITS, Constraint, reason_in
from ovserve.common.manifest import Vocabulary
from ovserve.common.status import StepClock
from ovserve.engine.grammar_tokenizer import grammar_tokenizer
from ovserve.engine.guide import GROWTH, Guide, RequestShare
from ovserve.errors import RequestError
from ovserve.system import posix
from ovserve.system.threads import ThreadPool

# For the grammars in use, and for those that are kept in case they are asked for again.
BUDGET, _KEPT = 2 * LARGEST + (32 << 20), 16 << 20
_LEAST, _FOR_NEWCOMERS = 256 << 10, 16 << 20
# llguidance compiles rules by recursion, and an object has a chain of them for its properties.
_STACK_BYTES = 64 << 20
_STARTING = threading.Lock()
_Key = tuple[str, str]


def _key(constraint: Constraint) -> _Key:
    return constraint.salt, constraint.grammar


class Grammars:
    """Each reply has a copy of a grammar that is compiled once. A reply for which there is no room waits.

    The work has a thread of its own, since the first grammar also has the whole vocabulary to index.
    """

    def __init__(self, folder: Path, vocabulary: Vocabulary, clock: StepClock | None = None) -> None:
        self._folder, self._vocabulary, self._clock = folder, vocabulary, clock or StepClock()
        self._thread, self._lock = ThreadPool(1, "ovserve-grammar"), threading.Lock()
        self._waiting: dict[Guide, None] = {}
        self._shares = WeakValueDictionary[
            int, RequestShare
        ]()  # by a request's constraint, which its replies have in common
        # The rest belongs to the thread.
        self._running: set[Guide] = set()
        self._users, self._used = Counter[_Key](), 0
        self._tokenizers: dict[tuple[str, ...], LLTokenizer] = {}  # by markers, which are the same for one model
        self._originals: dict[_Key, LLMatcher] = {}
        self._kept = LRUCache[_Key, tuple[LLMatcher, int]](_KEPT, lambda entry: entry[1])

    def guide(self, constraint: Constraint) -> Guide:
        """It must be closed, whether or not it has become ready."""
        share = self._shares.setdefault(id(constraint), RequestShare())
        guide = Guide(constraint, share, self._vocabulary.end_tokens, self._release)
        with self._lock:
            self._waiting[guide] = None
        with _STARTING:  # the first task starts the thread, and the size is the whole process's setting
            usual = threading.stack_size(_STACK_BYTES)
            try:
                self._thread.submit(self._admit)
            finally:
                threading.stack_size(usual)
        return guide

    def _tokenizer(self, constraint: Constraint) -> LLTokenizer:
        if (markers := constraint.markers) not in self._tokenizers:
            self._tokenizers[markers] = grammar_tokenizer(self._folder, self._vocabulary, markers)
            posix.trim_heap()
        return self._tokenizers[markers]

    def _release(self, guide: Guide) -> None:
        with self._lock:
            self._waiting.pop(guide, None)
        with suppress(RuntimeError):  # the interpreter is exiting
            self._thread.submit(self._free, guide)

    def _free(self, guide: Guide) -> None:
        if guide in self._running:
            self._running.remove(guide)
            guide.drop()
            guide.share.running -= 1
            self._users[key := _key(guide.constraint)] -= 1
            self._used -= self._cost(guide.constraint)
            if not self._users[key]:
                del self._users[key]
                original, size = self._originals.pop(key, None), _LEAST + guide.constraint.size
                if original and size <= _KEPT:
                    self._kept[key] = original, size
                elif original:
                    del original
                    posix.trim_heap()
            self._admit()

    def _cost(self, constraint: Constraint) -> int:
        """Of one more reply. The first also pays for the original."""
        return GROWTH + constraint.size * (1 if self._users[_key(constraint)] else 2)

    def _admit(self) -> None:
        while guide := self._next():
            constraint = guide.constraint
            self._used += self._cost(constraint)
            self._users[_key(constraint)] += 1
            guide.share.running += 1
            self._running.add(guide)
            if guide.ready.set_running_or_notify_cancel():
                try:
                    with self._clock.step():
                        guide.start(self._tokenizer(constraint), self._original(constraint))
                    guide.ready.set_result(None)
                except Exception as error:
                    guide.ready.set_exception(error)

    def _next(self) -> Guide | None:
        """Requests take turns. While the first in turn waits for room, only the first reply of another may pass it."""
        with self._lock:
            queue = sorted(self._waiting, key=lambda guide: guide.share.running)
            for guide in queue:
                has_replies = bool(guide.share.running)
                if has_replies and guide is not queue[0]:
                    break
                room = BUDGET - _FOR_NEWCOMERS * has_replies
                if not self._running or self._used + self._cost(guide.constraint) <= room:
                    del self._waiting[guide]
                    return guide
        return None

    def _original(self, constraint: Constraint) -> LLMatcher:
        if (key := _key(constraint)) not in self._originals:
            matcher = self._kept.pop(key)[0] if key in self._kept else self._compile(constraint)
            self._originals[key] = matcher
        return self._originals[key]

    def _compile(self, constraint: Constraint) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(constraint.grammar)
        matcher = LLMatcher(self._tokenizer(constraint), grammar, log_level=0, limits=LLParserLimits(**LIMITS))
        if matcher.is_error():
            field = constraint.field
            raise RequestError(f"`{field}` can't be enforced: {reason_in(matcher.get_error())}.", field)
        return matcher
