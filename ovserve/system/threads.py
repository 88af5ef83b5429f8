"""A thread pool that works for as long as any thread of the program does.

`ThreadPoolExecutor` refuses work once the main thread has returned, though other threads may go on using a model.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
# Each thread of every pool, with its queue and the flag that makes it cancel what is in that.
_RUNNING: dict[threading.Thread, tuple[_Tasks, threading.Event]] = {}


class ThreadPool(Executor):
    """Its threads start with its first tasks. They end when it is shut down or dropped, or as the program exits."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name, self._threads = size, name, list[threading.Thread]()
        self._tasks, self._cancelling, self._lock = _Tasks(), threading.Event(), threading.Lock()
        self._stop = weakref.finalize(self, self._tasks.put, None)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self._stop.alive:
                raise RuntimeError("The thread pool has been shut down.")
            if len(self._threads) < self._size:
                # A thread that referred to the pool would keep it from being dropped.
                work = partial(_work, self._tasks, self._cancelling)
                (thread := threading.Thread(target=work, name=self._name, daemon=True)).start()
                self._threads.append(thread)
                _RUNNING[thread] = self._tasks, self._cancelling
            self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._cancelling.set()
        with self._lock:
            self._stop()
        for thread in self._threads if wait else ():
            thread.join()


def _work(tasks: _Tasks, cancelling: threading.Event) -> None:
    while task := tasks.get():
        if cancelling.is_set():
            task[0].cancel()
        _run(*task)
        del task  # an idle thread must not keep its arguments or its result
    tasks.put(None)  # for the pool's next thread
    _RUNNING.pop(threading.current_thread(), None)


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # which holds the error, whose traceback holds this frame


def _finish_running_tasks() -> None:
    """A thread that came back from native code while Python was being torn down could crash the process."""
    running = _RUNNING.copy()
    for tasks, cancelling in running.values():
        cancelling.set()
        tasks.put(None)
    for thread in running:
        thread.join()


# At exit the newest finalizer runs first, so this one follows those that close models.
weakref.finalize(ThreadPool, _finish_running_tasks)
