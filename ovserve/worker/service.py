"""Loads one model as the server says, and then runs its requests."""

import gc
import logging
import math
import os
import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, TypeVar

from msgspec import Struct, structs

from ovserve.backends.backend import GenerationBackend, TensorEngine, Tensors
from ovserve.backends.opening import open_backend
from ovserve.common.events import Cancel, Event, LocalEngine, Prompt, Sampled
from ovserve.common.status import StepClock
from ovserve.errors import DamagedError, EngineError, ModelError, RequestError
from ovserve.system.logs import start_logging
from ovserve.system.posix import trim_heap
from ovserve.worker import messages
from ovserve.worker.messages import (
    Abort,
    Call,
    Failed,
    Heartbeat,
    Load,
    Loaded,
    Message,
    Open,
    Opened,
    Refused,
    Result,
    Submit,
    Token,
)
from ovserve.worker.sender import Sender

M = TypeVar("M", bound=Message)
HEARTBEAT_SECONDS = 0.25
# With this many messages unread, of about 200 bytes each, a reply is ended rather than kept in memory.
_MAX_BACKLOG = 100_000
# The memory of a request with a message this large is given back after it ends, and then ever less often,
# since work that had begun may hold it for a while.
_LARGE_BYTES = 1 << 20


class Service:
    # Loading sets one of these, and the server then sends only the requests that it takes.
    _token_engine: LocalEngine
    _tensor_engine: TensorEngine

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._sender = incoming, Sender(outgoing)
        self._commands: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._cancels: dict[int, Cancel] = {}
        self._prompt: Prompt | None = None
        self._pixels: list[bytes] = []
        self._large: set[int] = set()
        self._large_ended_at, self._trim_after = 0.0, math.inf
        self._clock = StepClock()  # for the thread that listens, which hands requests to the engine

    def run(self) -> None:
        self._send(messages.Started(os.getpid()))
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            engine = self._load()
        except (ModelError, OSError) as error:
            return self._send(Refused(str(error), isinstance(error, DamagedError)))
        gc.freeze()  # so that a collection looks only at what requests have made
        while not (status := engine.status()).faulted:
            self._send(Heartbeat(structs.replace(status, step_seconds=max(status.step_seconds, self._clock.seconds))))
            if time.monotonic() - self._large_ended_at >= self._trim_after:
                self._trim_after = 2 * self._trim_after + HEARTBEAT_SECONDS
                gc.collect()
                trim_heap()
            with suppress(queue.Empty):
                self._commands.get(timeout=HEARTBEAT_SECONDS)
        return self._sender.flush()

    def _load(self) -> LocalEngine | TensorEngine:
        command = self._next_command(Open)
        start_logging(command.log_level, command.log_file)
        backend = open_backend(command.version, command.config)
        text_folder = backend.text_folder if isinstance(backend, GenerationBackend) else None
        self._send(Opened(backend.task, text_folder, backend.needs(command.ram)))
        grant = self._next_command(Load)
        needs = backend.needs(grant.ram)
        if isinstance(backend, GenerationBackend):
            self._token_engine = backend.start(grant.ram, on_gpu=grant.on_gpu)
            self._send(Loaded(needs, self._token_engine.context_length, self._token_engine.lacks))
            return self._token_engine
        self._tensor_engine = backend.start()
        self._send(Loaded(needs, signature=self._tensor_engine.signature))
        return self._tensor_engine

    def _next_command(self, kind: type[M]) -> M:
        if not isinstance(command := self._commands.get(), kind):
            raise TypeError(f"The server sent {type(command).__name__} in place of {kind.__name__}.")
        return command

    def _listen(self) -> None:
        try:
            while size := int.from_bytes(self._incoming.read(messages.HEADER_BYTES)):
                with self._clock.step():
                    self._handle(messages.decode(self._incoming.read(size)), size)
        except BaseException:
            logging.exception("The worker failed")
            os._exit(1)
        os._exit(0)

    def _handle(self, message: Message, size: int) -> None:
        if isinstance(message, Submit | Call) and (size > _LARGE_BYTES or self._pixels):
            self._large.add(message.id)
        match message:
            case messages.Pixels(data):
                self._pixels.append(data)
            case Submit(number, prompt, options, index):
                if prompt and self._pixels:
                    images = zip(prompt.images, self._pixels, strict=True)
                    prompt = replace(prompt, images=tuple(replace(image, pixels=data) for image, data in images))
                    self._pixels = []
                self._prompt = prompt or self._prompt
                assert self._prompt
                self._cancels[number] = self._token_engine.submit(
                    self._prompt, options, index, partial(self._deliver, number)
                )
            case Call(number, inputs):
                future = self._tensor_engine.call(inputs)
                self._cancels[number] = future.cancel
                future.add_done_callback(partial(self._answer, number))
            case Abort(number):
                self._prompt = None
                if cancel := self._forget(number):
                    cancel()
            case _:
                self._commands.put(message)

    def _forget(self, number: int) -> Cancel | None:
        if number in self._large:
            self._large.discard(number)
            self._large_ended_at, self._trim_after = time.monotonic(), 0
        return self._cancels.pop(number, None)

    def _deliver(self, number: int, event: Event) -> None:
        """The server aborts every sequence in the end, finished or not."""
        if not isinstance(event, Sampled):
            return self._fail(number, event)
        self._sender.send(Token(number, event))
        if self._sender.backlog > _MAX_BACKLOG and not event.finish_reason and (cancel := self._forget(number)):
            cancel()
            self._fail(number, EngineError("The server fell too far behind the model."))
        return None

    def _answer(self, number: int, future: Future[Tensors]) -> None:
        self._forget(number)
        if future.cancelled():
            return
        if error := future.exception():
            self._fail(number, error)
        else:
            self._sender.send(Result(number, future.result()))

    def _fail(self, number: int, error: BaseException) -> None:
        field = error.field if isinstance(error, RequestError) else None
        self._sender.send(Failed(number, str(error), isinstance(error, RequestError), field))
        # Only a new process is sure to clear a fault, so the main thread looks for one now.
        self._commands.put(None)

    def _send(self, message: Struct) -> None:
        """For the main thread, which waits, so that heartbeats don't pile up and its last words aren't lost."""
        self._sender.send(message)
        self._sender.flush()
