"""Runs a program that forks, in a process of its own."""

import subprocess
import sys

from tests.support.models import ROOT

PROGRAM = """
import asyncio, os, signal, sys
import ovserve

def in_child(*calls):
    if not (pid := os.fork()):
        signal.alarm(40)
        for call in calls:
            try:
                print(call(), flush=True)
            except (ovserve.EngineError, ovserve.ModelError) as error:
                print(type(error).__name__, "forked" in str(error), flush=True)
        sys.exit(0)  # with all of Python's clean-up
    print("status", os.waitpid(pid, 0)[1], flush=True)
"""


def lines_of(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PROGRAM + program, *arguments], capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def after_main_thread(program):
    """The program's `work` is called in a thread, once the main one has returned."""
    thread = "threading.Thread(target=lambda: threading.main_thread().join() or work())"
    return f"{program}\nimport threading\n{thread}.start()"
