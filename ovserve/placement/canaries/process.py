"""Runs the examiner in a child process, as a GPU's kernels or its driver may crash or hang."""

import faulthandler
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ovserve.engine.stored_model import StoredModel
from ovserve.errors import last_words
from ovserve.placement.builder import Builder
from ovserve.placement.canaries.trials import Finding, Trial
from ovserve.placement.plan import Plan
from ovserve.system import posix

logger = logging.getLogger(__name__)

_COMMAND = [sys.executable, "-P", "-m", __name__]
# A server's watchdog would end the whole load after two idle minutes.
_HANG_SECONDS = 100
_FAULTS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE}
_WINDOWS_FAULTS = 0xC0000000


def examine(builder: Builder, plan: Plan, trials: list[Trial]) -> list[Finding]:
    """A finding for each trial, up to the first that fails."""
    with tempfile.TemporaryDirectory() as folder:
        (report := Path(folder) / "findings").touch()
        order = builder.stored.folder, builder.host, builder.accelerator, builder.cache, plan, trials, report
        child = subprocess.run(_COMMAND, input=pickle.dumps(order), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        findings = msgspec.json.Decoder(Finding).decode_lines(report.read_bytes())
    if len(findings) < len(trials) and not any(finding.failure for finding in findings):
        logger.debug("The canaries' process wrote:\n%s", child.stdout.decode(errors="replace"))
        findings.append(_ending(trials[len(findings)], child.returncode, child.stdout))
    return findings


def _ending(trial: Trial, status: int, output: bytes) -> Finding:
    if status in _FAULTS or status >= _WINDOWS_FAULTS:
        cause = signal.Signals(-status).name if status < 0 else f"{status:#x}"
        return Finding(None, f"{trial.subject} crashed the process ({cause})")
    if b"Timeout (" in output:
        return Finding(None, f"{trial.subject} hung for {_HANG_SECONDS} s", lasting=False)
    cause = f"signal {-status}" if status < 0 else last_words(output, status)[:200]
    return Finding(None, f"the check of {trial.subject} ended early ({cause})", lasting=False)


@contextmanager
def _ending_on_a_hang() -> Iterator[None]:
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _main() -> None:
    posix.end_with_parent()
    folder, host, accelerator, cache, plan, trials, report = pickle.load(sys.stdin.buffer)
    from ovserve.placement.canaries.examiner import Examiner  # a load that has its verdict doesn't need it

    examiner = Examiner(Builder(StoredModel(folder), host, accelerator, cache), plan, _ending_on_a_hang)
    for finding in examiner.examine(trials):
        with report.open("ab") as file:
            file.write(msgspec.json.encode(finding) + b"\n")
    os._exit(0)  # a GPU that has failed may hang while its memory is freed


if __name__ == "__main__":
    _main()
