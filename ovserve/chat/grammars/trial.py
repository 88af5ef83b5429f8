"""Compiles a grammar in a process of its own, where it can overflow the stack, hang or swell without harm.

It is run as a file and imports nothing of ours, so that it starts fast.
"""

import json
import os
import sys
import threading
import time

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Smaller than the stacks of the threads that will compile the grammar, and use it.
_COMPILING_STACK, _USING_STACK = 16 << 20, 768 << 10


def main() -> None:
    """Prints the error, which is null if it outgrew its limits, the bytes taken, and whether it accepts a prefix."""
    order, process, tokenizer = json.load(sys.stdin), psutil.Process(), LLTokenizer("byte")
    matchers, accepted, limits = list[LLMatcher](), list[bool](), LLParserLimits(**order["limits"])
    before, taken, deadline = process.memory_info().rss, 0, time.process_time() + order["seconds"]

    def build() -> None:
        matchers.append(LLMatcher(tokenizer, LLMatcher.grammar_from_lark(order["grammar"]), log_level=0, limits=limits))

    def use() -> None:
        matchers[0].compute_bitmask()
        accepted.append(matchers[0].deep_copy().consume_tokens(list(order["prefix"].encode())))

    for work, stack in ((build, _COMPILING_STACK), (use, _USING_STACK)):
        threading.stack_size(stack)
        (thread := threading.Thread(target=work, daemon=True)).start()
        while True:
            thread.join(0.002)
            taken = max(taken, process.memory_info().rss - before)
            if taken > order["bytes"] or time.process_time() > deadline:
                _answer(None, taken, False)
            if not thread.is_alive():
                break
    _answer(matchers[0].get_error(), taken, accepted[0])


def _answer(*parts: object) -> None:
    print(json.dumps(parts), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
