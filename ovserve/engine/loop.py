"""The thread that steps an engine. Requests join and leave between its steps."""

import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from ovserve.common.status import Status, StepClock
from ovserve.errors import EngineError, reason_for

logger = logging.getLogger(__name__)


class StepLoop(ABC):
    """A subclass calls `__init__` last, and changes its state only in `_step` and through `_between_steps`."""

    def __init__(self, clock: StepClock | None = None) -> None:
        """`clock` is shared with the threads that work for this one."""
        self._changes: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._clock, self._lock = clock or StepClock(), threading.Lock()
        self._closed = self._faulted = False
        self._thread = threading.Thread(target=self._run, name="ovserve-engine", daemon=True)
        self._thread.start()

    @property
    @abstractmethod
    def _busy(self) -> bool: ...

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _fail_all(self, error: EngineError) -> None: ...

    @abstractmethod
    def _load(self) -> tuple[int, int, float]:
        """Requests running, requests waiting, and the share of the cache in use. Called from other threads."""

    def status(self) -> Status:
        return Status(self._clock.seconds, *self._load(), self._faulted)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changes.put(None)
        self._thread.join()

    def _admit(self, change: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:
                raise EngineError("The model is closed.")
            self._changes.put(change)

    def _between_steps(self, change: Callable[[], object]) -> None:
        self._changes.put(change)

    def _run(self) -> None:
        while True:
            try:
                if self._busy and self._changes.empty():
                    with self._clock.step():
                        self._step()
                elif change := self._changes.get():
                    with self._clock.step():
                        change()
                else:
                    return self._fail_all(EngineError("The model was closed before the reply ended."))
            except Exception as error:
                if not isinstance(error, EngineError):  # which has been explained where it arose
                    logger.exception("A step failed")
                self._faulted = True
                self._fail_all(EngineError(f"The model failed: {reason_for(error)}."))
