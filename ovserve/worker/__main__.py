"""The worker's own side. It ends as soon as the server closes its input, or dies."""

import logging
import os
import queue
import signal
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from ovserve.engine.events import Cancel, Sampled
from ovserve.errors import EngineError, ModelError
from ovserve.worker.messages import Abort, Channel, Failed, Loaded, Refused, Token


def main() -> None:
    # Ctrl-C reaches the whole process group, and the server decides when its workers end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Numba imports SciPy if it is installed, for 40 MB that no kernel uses.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    # Anything that a library prints must stay out of the channel.
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()

    load = inbox.get()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ovserve").setLevel(load.log_level)
    from ovserve.placement.start import start_engine

    try:
        engine = start_engine(Path(load.folder), load.settings)
    except (ModelError, OSError) as error:
        return channel.send(Refused(str(error)))
    channel.send(Loaded(engine.context_length))

    def deliver(number: int, event: Sampled | EngineError) -> None:
        channel.send(Token(number, event) if isinstance(event, Sampled) else Failed(number, str(event)))

    # The server aborts every sequence in the end, finished or not.
    cancels: dict[int, Cancel] = {}
    while message := inbox.get():
        if isinstance(message, Abort):
            cancels.pop(message.id)()
        else:
            cancels[message.id] = engine.submit(
                message.prompt, message.options, message.index, partial(deliver, message.id)
            )
    return None


def _listen(channel: Channel, inbox: queue.SimpleQueue[Any]) -> None:
    for message in channel:
        inbox.put(message)
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        logging.exception("The worker failed")
    # An ordinary exit would wait for the thread that reads the input.
    os._exit(1)
