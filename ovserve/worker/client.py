"""The server's side of a worker."""

import itertools
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ovserve.engine.events import Cancel, Deliver
from ovserve.errors import EngineError, ModelError
from ovserve.placement.machine import usable_memory
from ovserve.request import Options
from ovserve.settings import Settings
from ovserve.worker.messages import Abort, Channel, Load, Loaded, Refused, Submit, Token
from ovserve.worker.watchdog import Watchdog

logger = logging.getLogger(__name__)
_COMMAND = [sys.executable, "-P", "-m", "ovserve.worker"]


class WorkerEngine:
    def __init__(self, folder: Path, settings: Settings) -> None:
        limit = usable_memory(settings.memory_limit)
        self.process = process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin and process.stdout
        self._pipes, self._channel = (process.stdin, process.stdout), Channel(process.stdout, process.stdin)
        self._channel.send(Load(str(folder), settings, logger.getEffectiveLevel()))
        with Watchdog(process, limit) as watchdog:
            reply = next(iter(self._channel), None)
        if not isinstance(reply, Loaded):
            self._end_process()
            refusal = reply.message if isinstance(reply, Refused) else None
            raise ModelError(watchdog.verdict or refusal or f"The worker for {folder} {self._fate()} while loading.")
        self.context_length = reply.context_length

        self.alive = True
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._receivers: dict[int, Deliver] = {}
        self._reader = threading.Thread(target=self._read, args=(folder,), name="ovserve-worker", daemon=True)
        self._reader.start()

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Cancel:
        with self._lock:
            if not self.alive:
                raise EngineError("The model's worker has ended.")
            self._receivers[number := next(self._numbers)] = deliver
        self._channel.send(Submit(number, prompt, options, index))

        def cancel() -> None:
            with self._lock:
                known = self._receivers.pop(number, None)
            if known:
                self._channel.send(Abort(number))

        return cancel

    def close(self) -> None:
        self.alive = False
        self.process.kill()
        self._reader.join()

    def _read(self, folder: Path) -> None:
        for message in self._channel:
            if deliver := self._receivers.get(message.id):
                deliver(message.sampled if isinstance(message, Token) else EngineError(message.message))
        with self._lock:
            unexpected, self.alive = self.alive, False
            waiting, self._receivers = self._receivers, {}
        for deliver in waiting.values():
            deliver(EngineError("The model's worker ended before the reply did."))
        self._end_process()
        if unexpected:
            logger.error("The worker for %s %s; the next request loads it again.", folder, self._fate())

    def _end_process(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.close()

    def _fate(self) -> str:
        status = self.process.returncode
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
