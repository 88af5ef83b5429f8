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

# Smaller than that of any thread which will use the grammar.
_STACK_BYTES = 768 << 10


def main() -> None:
    """Prints the error, if there is one, and the bytes that it took."""
    order, process, errors = json.load(sys.stdin), psutil.Process(), []
    tokenizer = LLTokenizer("byte")

    def attempt() -> None:
        matcher = LLMatcher(tokenizer, order["grammar"], log_level=0, limits=LLParserLimits(**order["limits"]))
        matcher.compute_bitmask()
        errors.append((matcher.get_error(), process.memory_info().rss))

    threading.stack_size(_STACK_BYTES)
    thread, before, taken = threading.Thread(target=attempt, daemon=True), process.memory_info().rss, 0
    thread.start()
    while thread.is_alive() and taken <= order["bytes"] and time.process_time() < order["seconds"]:
        thread.join(0.002)
        taken = max(taken, process.memory_info().rss - before)
    fits = errors and (taken := max(taken, errors[0][1] - before)) <= order["bytes"]
    print(json.dumps([errors[0][0] if fits else "it takes too much memory or time to compile", taken]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
