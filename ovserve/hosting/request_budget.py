"""The memory budget that requests share: their bodies, what is made of them, and their replies.

Only coroutines wait for it. Work on a thread that finds too little gives up, and is run again when there is room.
"""

import asyncio
import contextvars
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from aiohttp import web

from ovserve.common.allowance import CURRENT
from ovserve.errors import OverloadedError, format_size

T = TypeVar("T")
# A request this small is never refused. The caps on connections and queues bound how many there are.
_SMALL_BYTES, _SMALL_BODY_BYTES = 256 << 10, 32 << 10
# A larger one must leave this many times its size free for smaller ones, up to this share of the whole.
_HEADROOM_TIMES, _HEADROOM_SHARE = 8, 0.125
_HEAVY_BYTES = 24 << 20
_LIGHT_THREADS, _HEAVY_THREADS = 2, 3
_ACCOUNT: contextvars.ContextVar["Account"] = contextvars.ContextVar("account")
_FULL = "The server's memory is taken up by other requests; try again shortly."


class _ShortageError(OverloadedError):
    def __init__(self, total: int) -> None:
        super().__init__(_FULL)
        self.total = total


class RequestBudget:
    def __init__(self, wait_seconds: float) -> None:
        self.capacity = 0
        self.ceiling = 0  # the capacity once models have finished loading and leaving
        self.used = 0
        self.overdrawn = False  # what no account covers has taken the room
        self.released = 0  # since the start, apart from the smallest requests
        self.wait_seconds, self.lock = wait_seconds, threading.RLock()
        self._waiting: dict[Account, tuple[int, asyncio.Future[bool]]] = {}
        self._granting: asyncio.Handle | None = None
        self._numbers, self._lasting = itertools.count(), 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def short(self) -> bool:
        return self.overdrawn or bool(self._waiting)

    @contextmanager
    def account(self) -> Iterator["Account"]:
        """A request's own, for the length of the block. One that is already open is carried on."""
        if (outer := _ACCOUNT.get(None)) and not outer.closed:
            yield outer
            return
        with self.separate_account() as account:
            yield account

    @contextmanager
    def separate_account(self) -> Iterator["Account"]:
        # It isn't reset, as a generator may be closed in another context. A closed one is passed over.
        _ACCOUNT.set(account := Account(self, next(self._numbers)))
        try:
            yield account
        finally:
            account.close()

    def resize(self, capacity: int, ceiling: int) -> None:
        self.capacity, self.ceiling = capacity, ceiling
        self._grant_soon()

    def add(self, size: int) -> None:
        """Counts memory that is taken whether there is room or not. A negative size gives it back."""
        with self.lock:
            self.used += size
            self.released += -size if size < -_SMALL_BODY_BYTES * 2 else 0
        if size < 0:
            self._grant_soon()

    def add_lasting(self, size: int) -> None:
        """As `add`, for memory that no waiting will free, such as an open connection's."""
        self._lasting += size
        self.add(size)

    def take(self, account: "Account", total: int) -> bool:
        with self.lock:
            if total > account.held:
                if total > account.sure and not _fits(total, self.capacity - self.used + account.held, self.capacity):
                    return False
                self.used, account.held = self.used + total - account.held, total
            return True

    def check_possible(self, total: int) -> None:
        if total > _SMALL_BYTES and not _fits(total, self.ceiling, self.ceiling):
            most = format_size(max(_SMALL_BYTES, int(self.ceiling * (1 - _HEADROOM_SHARE))))
            message = f"The request needs at least {format_size(total)} of memory, and this server has {most} for one"
            raise web.HTTPRequestEntityTooLarge(0, 0, text=f"{message}; send less at once, or raise --memory-limit.")

    async def wait(self, account: "Account", total: int) -> None:
        if self.take(account, total):
            return
        self.check_possible(total)
        self._waiting[account] = total, (granted := asyncio.get_running_loop().create_future())
        try:
            self._grant_soon()
            await asyncio.wait([granted], timeout=self.wait_seconds)
        finally:
            self._waiting.pop(account, None)
        if not (granted.done() and granted.result()):
            raise OverloadedError(_FULL)

    def _grant_soon(self) -> None:
        """Once for each turn of the event loop, however many come and go in it."""
        if self._waiting and not self._granting:
            self._granting = asyncio.get_running_loop().call_soon(self._grant)

    def _grant(self) -> None:
        """Oldest first. If those that wait hold what the oldest needs, the youngest are refused, so none deadlocks."""
        self._granting = None
        for account in sorted(self._waiting, key=lambda account: account.number):
            if self.take(account, self._waiting[account][0]):
                self._waiting.pop(account)[1].set_result(True)
        room = self.capacity - self._lasting
        waiting = sorted(self._waiting, key=lambda account: account.number)
        if oldest := next((each for each in waiting if _fits(self._waiting[each][0], room, self.capacity)), None):
            others = [each for each in waiting if each is not oldest]
            room -= sum(account.held for account in others)
            while not _fits(self._waiting[oldest][0], room, self.capacity):
                room += (youngest := others.pop()).held
                self._waiting.pop(youngest)[1].set_result(False)


def _fits(total: int, room: float, capacity: int) -> bool:
    return total + min(total * _HEADROOM_TIMES, capacity * _HEADROOM_SHARE) <= room


class Account:
    """One request's part. `spend` and `refund` may be called on a thread, and the rest on the event loop."""

    def __init__(self, budget: RequestBudget, number: int) -> None:
        self.number, self._budget = number, budget
        self.used = 0
        self.held = 0  # of the budget, which may be more than is used while work is under way
        self.closed = False
        self.streams = False  # its reply is sent as it is made, so it doesn't pile up
        self.sure = _SMALL_BYTES  # what it can always have
        self._working = False
        self._executor_limit = math.inf

    def spend(self, size: int) -> None:
        total = self.used + size
        if self.closed or total > self._executor_limit or not self._budget.take(self, total):
            self._budget.check_possible(total)
            raise _ShortageError(total)
        self.used = total

    def refund(self, size: int) -> None:
        self.used -= size

    def overdraw(self, size: int) -> None:
        """For what is in memory already."""
        self.used += size
        self._budget.add(max(0, self.used - self.held))
        self.held = max(self.held, self.used)

    async def reserve(self, size: int) -> None:
        await self._budget.wait(self, self.used + size)
        self.used += size

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """A client decides how long this lasts, so less is sure."""
        self.sure = _SMALL_BODY_BYTES
        try:
            yield
        finally:
            self.sure = _SMALL_BYTES

    def settle(self) -> None:
        """Gives back what is held and no longer used."""
        if not self._working:
            kept = 0 if self.closed else self.used
            spare, self.held = self.held - kept, kept
            self._budget.add(-spare)

    def close(self) -> None:
        self.closed = True
        self.settle()

    async def run(self, work: Callable[[], T], executors: "Executors | None") -> T:
        """`work` may be run several times. With no executors, it is brief enough for the event loop."""
        # Only the work is counted, and not a task that the request happens to start, such as a model's loading.
        before, context = self.used, contextvars.copy_context()
        context.run(CURRENT.set, self)

        def counted() -> T:
            return context.run(work)

        try:
            while True:
                try:
                    return await self._on_thread(counted, executors) if executors else counted()
                except _ShortageError as shortage:
                    self.used, total = before, shortage.total
                await self._budget.wait(self, total)
        finally:
            self.settle()

    async def _on_thread(self, work: Callable[[], T], executors: "Executors") -> T:
        heavy, loop = self.held > _HEAVY_BYTES, asyncio.get_running_loop()
        self._working, self._executor_limit = True, math.inf if heavy else _HEAVY_BYTES
        future = (executors.heavy if heavy else executors.light).submit(work)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.done() or future.cancel():
                self._working, self._executor_limit = False, math.inf
            else:  # its client has left, and the memory is in use until the thread notices
                future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._stopped))
            del future  # which holds its exception, whose traceback holds this frame

    def _stopped(self) -> None:
        self._working = False
        self.settle()


class Executors:
    """Threads for one kind of work, so that it delays no other, and its large requests delay none of its small ones."""

    def __init__(self, name: str) -> None:
        self.light = ThreadPoolExecutor(_LIGHT_THREADS, f"ovserve-{name}")
        self.heavy = ThreadPoolExecutor(_HEAVY_THREADS, f"ovserve-{name}-heavy")


def current_account() -> Account:
    return _ACCOUNT.get()
