"""The worker's own side. It ends as soon as the server closes its input, or dies."""

import logging
import os
import signal
import sys

from ovserve.graphs import posix


def main() -> None:
    # Ctrl-C and a service manager signal the whole group, and the server decides when its workers end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    posix.end_with_parent()  # a worker that hangs can't notice its input closing
    # Numba imports SciPy if it is installed, for 40 MB that no kernel uses.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    # Anything that a library prints must stay out of the channel.
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from ovserve.worker.service import Service

    Service(sys.stdin.buffer, outgoing).run()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        logging.exception("The worker failed")
    # An ordinary exit would wait for the thread that reads the input.
    os._exit(1)
