"""The worker's own side. It ends as soon as the server closes its input, or dies."""

import logging
import os
import signal
import sys
from pathlib import Path

from ovserve.system import posix
from ovserve.system.streams import prepare_streams

# A model's threads fill every core, and the server must still get one at once, for health checks and streams.
_NICENESS = 4


def main() -> None:
    # A console and a service manager signal every process, and the server decides when its workers end.
    for number in (signal.SIGINT, posix.TERMINATION):
        signal.signal(number, signal.SIG_IGN)
    posix.end_with_parent()  # a worker that hangs can't notice its input closing
    posix.lower_priority(_NICENESS)
    prepare_streams()
    # Numba imports SciPy if it is installed, for 40 MB that no kernel uses.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    # Anything that a library prints must stay out of the channel.
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # On Windows, a DLL that is loading looks at descriptor 0, and waits for as long as a thread is reading it.
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    from ovserve.worker.service import Service

    Service(incoming, outgoing).run()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        logging.exception("The worker failed")
    # An ordinary exit would wait for the thread that reads the input.
    os._exit(1)
