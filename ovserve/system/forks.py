"""A forked process has none of its parent's threads, so whatever waits for one of them there waits for ever."""

import os
import weakref
from collections.abc import Callable

from ovserve.errors import ModelError
from ovserve.system import posix

_ADVICE = "Start processes with multiprocessing's `spawn` method, or fork before any model is pulled or loaded."
INHERITED_MODEL = f"The model was loaded before this process was forked, and its threads stayed behind. {_ADVICE}"
_inherited: list[bool] = []  # for each fork, whether the parent had one of OpenVINO's devices
posix.after_fork(lambda: _inherited.append(posix.has_loaded("libopenvino_intel_")))


def require_own_threads() -> None:
    if any(_inherited):
        raise ModelError(f"This process was forked from one that had used OpenVINO, whose threads it lacks. {_ADVICE}")


class Owner:
    """Closes what a process has started, in that process alone."""

    def __init__(self, user: object, close: Callable[[], object]) -> None:
        self._pid = os.getpid()
        self.close = weakref.finalize(user, self._close, close)

    @property
    def is_here(self) -> bool:
        return os.getpid() == self._pid

    def _close(self, close: Callable[[], object]) -> None:
        if self.is_here:
            close()
        else:  # freeing it would wait for its threads too
            posix.leak(close)
