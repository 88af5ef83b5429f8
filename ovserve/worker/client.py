"""The server's side of a worker. It lives on the event loop, which a stuck worker can't block."""

import asyncio
import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil
from msgspec import Struct

from ovserve.backends.backend import Tensors
from ovserve.common.config import ModelConfig
from ovserve.common.events import Cancel, Deliver, Prompt
from ovserve.common.request import SamplingParams
from ovserve.common.status import Status
from ovserve.common.tensors import Signature, Tensor
from ovserve.errors import DamagedError, EngineError, ModelError, RequestError
from ovserve.repository.layouts import Version
from ovserve.system.logs import log_settings
from ovserve.system.posix import ProcessGroup
from ovserve.worker import messages
from ovserve.worker.messages import Call, Failed, Heartbeat, Load, Loaded, Open, Opened, Result, Submit, Token
from ovserve.worker.outbox import Outbox
from ovserve.worker.watchdog import held_memory, watch_load

_COMMAND = [sys.executable, "-P", "-m", "ovserve.worker"]
_READ_BUFFER_BYTES = 1 << 20
# A long step leaves Python free to send heartbeats, so silence needs less patience.
_SILENCE_SECONDS, _CHECK_SECONDS = 20, 0.25


class ProcessWorker:
    available = True

    def __init__(self, process: asyncio.subprocess.Process, hang_seconds: float) -> None:
        self.process, self.status, self._hang_seconds = process, Status(), hang_seconds
        self.pid = process.pid  # until the worker says which it is
        self._group: ProcessGroup | None = None
        self.context_length, self.lacks = 0, frozenset[str]()
        self.signature: Signature | None = None
        self.replicas: Mapping[tuple[str, str], Status] = {}
        self._numbers, self._receivers = itertools.count(), dict[int, Callable[[Any], None]]()
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        self._silence, self._kill_reason = 0.0, ""
        assert process.stdin
        self._outbox = Outbox(process.stdin)
        self._monitor: asyncio.Task[None] | None = None
        self.ended = asyncio.create_task(self._read())  # its result says how

    @classmethod
    async def start(cls, hang_seconds: float) -> "ProcessWorker":
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *_COMMAND, stdin=pipe, stdout=pipe, limit=_READ_BUFFER_BYTES, process_group=0
        )
        return cls(process, hang_seconds)

    @property
    def held(self) -> int:
        with suppress(OSError, psutil.Error):
            return held_memory(self.pid)
        return 0

    async def open(self, version: Version, config: ModelConfig, ram: int) -> Opened:
        """Hashing, adopting an export and reading a model happen now, and may take what the machine has."""
        return await self._ask_watched(Open(version, config, ram, *log_settings()), sys.maxsize)

    async def load(self, ram: int, limit: int, on_gpu: int = 0) -> Loaded:
        """It plans for `ram` and for that much of a card, and is stopped if it passes `limit`."""
        loaded: Loaded = await self._ask_watched(Load(ram, on_gpu), limit)
        self.context_length, self.lacks, self.signature = loaded.context_length, loaded.lacks, loaded.signature
        self._monitor = asyncio.create_task(self._watch_for_hang())
        return loaded

    def submit(self, prompt: Prompt, options: SamplingParams, index: int, deliver: Deliver) -> Cancel:
        return self._begin(Submit(next(self._numbers), prompt, options, index), deliver)

    async def call(self, inputs: Mapping[str, Tensor]) -> Tensors:
        assert self.signature
        self.signature.check(inputs)
        outcomes: asyncio.Queue[Tensors | Exception] = asyncio.Queue()
        cancel = self._begin(Call(next(self._numbers), dict(inputs)), outcomes.put_nowait)
        try:
            if isinstance(outcome := await outcomes.get(), Exception):
                raise outcome
            return outcome
        finally:
            cancel()

    def close(self) -> None:
        if self._group:
            self._group.kill()
        else:
            with suppress(ProcessLookupError):
                self.process.kill()

    async def _ask_watched(self, command: Struct, limit: int) -> Any:
        watchdog = asyncio.create_task(watch_load(self.pid, limit, self._hang_seconds))
        watchdog.add_done_callback(lambda task: None if task.cancelled() else self.close())
        try:
            return await self._ask(command)
        except ModelError:
            if watchdog.done() and (verdict := watchdog.result()):
                raise verdict from None
            raise
        finally:
            watchdog.cancel()

    async def _ask(self, command: Struct) -> Any:
        self._outbox.send(command)
        if (reply := await self._replies.get()) is None:
            raise ModelError(f"The worker {await asyncio.shield(self.ended)} while loading.")
        if isinstance(reply, messages.Refused):
            raise (DamagedError if reply.damaged else ModelError)(reply.message)
        return reply

    def _begin(self, request: Submit | Call, deliver: Callable[[Any], None]) -> Cancel:
        if self.ended.done():
            raise EngineError("The model's worker has ended.")
        number = request.id
        self._outbox.send(request)
        self._receivers[number] = deliver

        def cancel() -> None:
            if self._receivers.pop(number, None):
                self._outbox.abort(number)

        return cancel

    async def _read(self) -> str:
        incoming = self.process.stdout
        assert incoming
        with suppress(asyncio.IncompleteReadError):
            while size := int.from_bytes(await incoming.readexactly(messages.HEADER_BYTES)):
                self._receive(messages.decode(await incoming.readexactly(size)))
        if self._monitor:
            self._monitor.cancel()
        self._outbox.close()
        status = await self.process.wait()
        self.close()  # what it started
        self._group = None  # whose number may be given to another
        waiting, self._receivers = self._receivers, {}
        for deliver in waiting.values():
            deliver(EngineError("The model's worker ended before the reply did."))
        self._replies.put_nowait(None)
        return self._kill_reason or _exit_reason(status)

    def _receive(self, message: messages.Message) -> None:
        match message:
            case Token(number, sampled):
                self._receivers.get(number, _ignore)(sampled)
            case Result(number, outputs):
                self._receivers.pop(number, _ignore)(outputs)
            case Failed(number, text, bad_request, field):
                self._receivers.get(number, _ignore)(RequestError(text, field) if bad_request else EngineError(text))
            case Heartbeat(status):
                self.status, self._silence = status, 0
            case messages.Started(pid):
                self.pid = pid
                with suppress(OSError):  # it has ended already
                    self._group = ProcessGroup(pid)
            case _:
                self._replies.put_nowait(message)

    async def _watch_for_hang(self) -> None:
        """Silence is counted in checks, so that a pause of the server itself is not held against the worker."""
        while (
            self._silence < min(self._hang_seconds, _SILENCE_SECONDS) and self.status.step_seconds < self._hang_seconds
        ):
            await asyncio.sleep(_CHECK_SECONDS)
            self._silence += _CHECK_SECONDS
        self._kill_reason = f"hung for {max(self._silence, self.status.step_seconds):.0f} s"
        self.close()


def _exit_reason(status: int) -> str:
    """Windows's codes for a crash are known in hexadecimal."""
    if status < 0:
        return f"was ended by signal {-status}"
    return f"exited with status {status:#x}" if status > 255 else f"exited with status {status}"


def _ignore(_event: object) -> None:
    pass
