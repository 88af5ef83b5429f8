"""One version of a model in one worker, from its loading to its end."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ovserve.backends.backend import Needs
from ovserve.catalog.scanning import Candidate
from ovserve.chat.model import LoadedModel
from ovserve.common.manifest import Task
from ovserve.hosting.worker import Worker


class Instance:
    worker: Worker
    task: Task
    text: LoadedModel  # if the task is generation
    loading: asyncio.Task[None]

    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.version = candidate, candidate.version
        self.needs = Needs(0, 0)
        self.capabilities: set[str] = set()
        self.loaded_at: float | None = None
        self.keep_seconds: float | None = None
        self.retired = False
        self.drained_for_swap = False  # it was retired before its successor had loaded, as both don't fit
        self.users, self.last_used = 0, time.monotonic()
        self.ended = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.loaded_at is not None and not self.retired and not self.worker.ended.done()

    @property
    def idle(self) -> bool:
        return self.ready and not self.users

    @contextmanager
    def used(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users, self.last_used = self.users - 1, time.monotonic()
            self.retired |= self.idle and self.keep_seconds == 0
            self._end_if_drained()

    def keep(self, seconds: float) -> None:
        """A client says how long it may stay idle."""
        self.keep_seconds = seconds
        if self.idle and not seconds:
            self.retire()

    def retire(self) -> None:
        """It takes no more requests, and ends when those that it has are finished."""
        self.retired = True
        self._end_if_drained()

    def _end_if_drained(self) -> None:
        if self.retired and not self.users and self.loaded_at is not None:
            self.worker.close()
