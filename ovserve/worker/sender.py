"""Writes a worker's messages to the server, in order. What would have to wait for the pipe is left to a thread."""

import queue
import threading
from contextlib import suppress
from typing import IO

from msgspec import Struct

from ovserve.system import posix
from ovserve.worker import messages


class Sender:
    def __init__(self, pipe: IO[bytes]) -> None:
        self.backlog = 0  # messages that the thread has yet to write
        self._pipe, self._lock = pipe, threading.Lock()
        self._unsent = queue.SimpleQueue[bytearray | threading.Event]()
        threading.Thread(target=self._write_backlog, name="ovserve-sender", daemon=True).start()

    def send(self, message: Struct) -> None:
        """It never blocks, and may be called on any thread."""
        frame = messages.encode(message)
        with self._lock:
            # Waking the thread for every token would take a core from the kernels.
            if not self.backlog and posix.pipe_has_room(self._pipe.fileno(), len(frame)):
                self._write(frame)
            else:
                self.backlog += 1
                self._unsent.put(frame)

    def flush(self) -> None:
        """Waits until all that was sent before is in the pipe."""
        if self.backlog:
            self._unsent.put(written := threading.Event())
            written.wait()

    def _write_backlog(self) -> None:
        while True:
            if isinstance(item := self._unsent.get(), threading.Event):
                item.set()
            else:
                self._write(item)
                with self._lock:
                    self.backlog -= 1
            del item  # a result may be large

    def _write(self, frame: bytearray) -> None:
        with suppress(OSError):  # that the server has gone shows on the incoming side
            self._pipe.write(frame)
            self._pipe.flush()
