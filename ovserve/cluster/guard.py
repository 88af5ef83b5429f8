"""Kills a replica that has frozen. Ray only asks it to exit, so it would keep its memory and its share of the node.

This file is also the guard's own program, which needs only the standard library.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

_BEAT_SECONDS, _MISSED_BEATS = 1, 15


def start_guard() -> None:
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        with suppress(OSError):
            while guard.stdin and guard.stdin.write(b"."):
                time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, name="ovserve-beat", daemon=True).start()


def _guard(pid: int) -> None:
    """Silence is counted in checks, so that a pause of the whole machine is not held against the replica."""
    heard, missed = threading.Event(), 0

    def listen() -> None:
        while os.read(0, 64):
            heard.set()
        os._exit(0)  # the replica has ended

    threading.Thread(target=listen, daemon=True).start()
    while missed < _MISSED_BEATS:
        heard.clear()
        time.sleep(_BEAT_SECONDS)
        missed = 0 if heard.is_set() else missed + 1
    os.kill(pid, 9)  # Windows has no name for this signal, but ends the process all the same


if __name__ == "__main__":
    _guard(int(sys.argv[1]))
