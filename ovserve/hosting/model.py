"""One name on a server: which of its versions answer, and how they are loaded, swapped and restarted."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Literal

from ovserve.catalog.entries import VersionPolicy
from ovserve.catalog.scanning import Candidate, EntryScan
from ovserve.common.config import ModelConfig
from ovserve.converters.source import stamp
from ovserve.errors import ModelError, OverloadedError, UnavailableError, UnknownModelError
from ovserve.hosting.backoff import Backoff
from ovserve.hosting.contexts import Contexts
from ovserve.hosting.instance import Instance
from ovserve.hosting.limits import Limits
from ovserve.hosting.loading import load
from ovserve.hosting.model_budget import ModelBudget
from ovserve.hosting.worker import StartWorker

logger = logging.getLogger(__name__)
# "sleeping" loads on the next request, and "unloaded" only when an operator says so.
State = Literal["ready", "loading", "sleeping", "failed", "unloaded"]
_ON_DEMAND_IDLE_SECONDS = 15 * 60
# A folder has no manifest to say that it is whole, so it must stop changing first.
_SETTLE_SECONDS = 1


class Model:
    def __init__(self, scan: EntryScan, start_worker: StartWorker, model_budget: ModelBudget, limits: Limits) -> None:
        self.name, self.scan = scan.entry.name, scan
        self.instances: list[Instance] = []  # loading, ready or draining
        self.sequences = 0  # admitted, whether running or waiting
        self.restarts = 0
        self._start_worker, self._model_budget, self._limits, self._backoff = (
            start_worker,
            model_budget,
            limits,
            Backoff(),
        )
        self._contexts = Contexts(model_budget)
        self._current: Instance | None = None  # answers the bare name
        self._warm = scan.entry.preload  # it is meant to be loaded now
        self._stopped = False
        self._load_task: asyncio.Task[None] | None = None

    @property
    def selected(self) -> list[Candidate]:
        """What the policy serves, oldest first. A broken version gives its place to an older one."""
        sound = [candidate for candidate in self.scan.candidates if not self._backoff.is_broken(candidate)]
        return (sound or self.scan.candidates)[-((self.scan.entry.policy or VersionPolicy()).latest or 0) :]

    @property
    def default(self) -> Candidate | None:
        if self._current and self._current.ready:
            return self._current.candidate
        return next(reversed(self.selected), None)

    @property
    def listed(self) -> list[Candidate]:
        """For each number that a request may name, what would answer it; oldest first."""
        broken = filter(self._backoff.is_broken, self.scan.candidates)
        by_number = {c.number: c for c in (*broken, *self.selected, self.default) if c}
        return [by_number[number] for number in sorted(by_number)]

    @property
    def healthy(self) -> bool:
        """False if it is meant to be loaded, and isn't. Requests that are held for a swap will be answered."""
        current = self._current
        return not self._warm or bool(
            current and ((current.ready and current.worker.available) or current.drained_for_swap)
        )

    def find(self, number: int | None) -> Candidate:
        if found := self.default if number is None else next((c for c in self.listed if c.number == number), None):
            return found
        if not self.selected:
            raise UnknownModelError(f"'{self.name}' has no version that can be served; the server's log says why.")
        numbers = ", ".join(str(candidate.number) for candidate in self.selected)
        raise UnknownModelError(f"'{self.name}' has no version {number} on offer; it has {numbers}.")

    def state(self, candidate: Candidate) -> tuple[State, ModelError | None]:
        if self._stopped:
            return "unloaded", None
        if instance := self._instance_of(candidate):
            return "ready" if instance.ready else "loading", None
        error = self._backoff.error(candidate)
        return "failed" if error else "sleeping", error

    async def context_length(self, candidate: Candidate) -> int | None:
        """What a request will get. It loads nothing, and is None for a classic model or one that can't be loaded."""
        if (instance := self._instance_of(candidate)) and instance.ready and instance.task == "generation":
            return instance.worker.context_length
        if self.scan.entry.remote:
            return candidate.config.generation.context_length
        return await self._contexts.forecast(candidate)

    def idle_seconds(self, instance: Instance) -> float:
        """How long it stays loaded without a request."""
        if instance.keep_seconds is not None:
            return instance.keep_seconds
        entry = self.scan.entry
        choices = entry.idle_seconds, self._limits.idle_seconds, 0 if entry.preload else _ON_DEMAND_IDLE_SECONDS
        return next(seconds for seconds in choices if seconds is not None) or math.inf

    @contextmanager
    def admitted(self, count: int, already: int = 0) -> Iterator[None]:
        """A request with more sequences than the queue holds is let in when it is alone."""
        running = (self.default.config if self.default else ModelConfig()).concurrency
        if count and self.sequences > already and self.sequences + count > running + self._limits.max_queue:
            raise OverloadedError(
                f"The queue for '{self.name}' is full, at {self._limits.max_queue}; try again shortly."
            )
        self.sequences += count
        try:
            yield
        finally:
            self.sequences -= count

    @asynccontextmanager
    async def use(self, number: int | None) -> AsyncIterator[Instance]:
        """Waits for a load if need be. The instance stays until the block ends."""
        failed = set()
        while True:
            if self._stopped:
                raise UnavailableError(f"'{self.name}' has been unloaded.")
            instance = self._start(candidate := self.find(number))
            with instance.used():
                if not instance.loading.done():  # a client that leaves must not cancel a load that others wait for
                    await asyncio.wait([instance.loading])
                if instance.ready:
                    yield instance
                    return
            if error := self._backoff.error(candidate):
                failed.add(candidate)
                if self.find(number) in failed:  # there is no other
                    raise error

    async def load(self) -> None:
        """As an operator asks: what has failed is tried again."""
        self._stopped, self._warm, self._backoff = False, True, Backoff()
        await self.settled()
        async with self.use(None):
            pass

    async def unload(self) -> None:
        """Running requests finish."""
        self._stopped, self._warm = True, False
        for instance in self.instances:
            instance.retire()
            instance.loading.cancel()
        if self._load_task:
            self._load_task.cancel()
        await asyncio.gather(*(instance.ended.wait() for instance in self.instances))

    @asynccontextmanager
    async def unloaded(self) -> AsyncIterator[None]:
        """For the length of the block."""
        before = self._stopped, self._warm
        try:
            await self.unload()
            yield
        finally:
            self._stopped, self._warm = before

    async def settled(self) -> None:
        """Until what should be loaded is, or has failed."""
        for _ in range(2):  # a round that is under way may have seen an older scan
            self.reconcile()
            if self._load_task:
                await asyncio.wait([self._load_task])

    def reconcile(self) -> None:
        """Called often. It unloads what is idle or withdrawn, and loads what is missing or new."""
        self._backoff.keep(self.scan.candidates)
        self._contexts.keep(self.scan.candidates)
        for instance in self.instances:
            if instance.ready and (reason := self._reason_to_unload(instance)):
                logger.info("Unloading %s, which %s.", instance.version, reason)
                instance.retire()
        if (
            self._current and self._current.retired and not self._current.drained_for_swap
        ):  # by time, for room, or for good
            self._warm = self.scan.entry.preload and not self._stopped and not self.scan.candidates
            self._current = None
        if self._missing() and (self._load_task is None or self._load_task.done()):
            self._load_task = asyncio.create_task(self._load_missing())

    def _reason_to_unload(self, instance: Instance) -> str | None:
        if instance is self._current:
            if instance.version.number not in self.scan.present and not self._missing():
                return "is no longer on offer"
        elif instance.candidate not in self.selected:
            return "is no longer on offer"
        return (
            "is idle" if instance.idle and time.monotonic() - instance.last_used > self.idle_seconds(instance) else None
        )

    def _missing(self) -> list[Candidate]:
        """What to load now, the newest first."""
        if not self._warm:
            return []
        current, entry = self._current, self.scan.entry
        wanted = self.selected[::-1] if entry.policy and entry.preload else self.selected[-1:]
        if current and current.ready:
            # An older version takes over only from one that has gone. The others load once, not after each eviction.
            floor = current.version.number if current.version.number in self.scan.present else 0
            newest = [c for c in wanted[:1] if c.number >= floor and c != current.candidate]
            wanted = newest + [c for c in wanted[1:] if c not in self._backoff.ever_loaded]
            wanted = [c for c in wanted if not self._backoff.is_broken(c)]
        return [c for c in wanted if not self._backoff.wait(c)]

    async def _load_missing(self) -> None:
        tried = set()
        while candidate := next((candidate for candidate in self._missing() if candidate not in tried), None):
            tried.add(candidate)
            if self._current and self._current.ready and not await _is_settled(candidate):
                return
            await asyncio.wait([(instance := self._start(candidate)).loading])
            if instance.ready and candidate in self.selected[-1:]:  # it may have been loaded by its number before
                self._promote(instance)

    def _instance_of(self, candidate: Candidate) -> Instance | None:
        live = (instance for instance in self.instances if instance.ready or not instance.loading.done())
        return next((instance for instance in live if instance.candidate == candidate), None)

    def _start(self, candidate: Candidate) -> Instance:
        if instance := self._instance_of(candidate):
            return instance
        if seconds := self._backoff.wait(candidate):
            error = self._backoff.error(candidate)
            raise error if error and self._backoff.is_broken(candidate) else UnavailableError(str(error), seconds)
        self.instances.append(instance := Instance(candidate))
        instance.loading = asyncio.create_task(self._load(instance))
        instance.loading.add_done_callback(lambda _: self._forget(instance) if instance.loaded_at is None else None)
        return instance

    async def _load(self, instance: Instance) -> None:
        newest = instance.candidate in self.selected[-1:]
        try:
            replaced = self._outdated() if newest else []
            candidate = instance.candidate
            config = candidate.config if self.scan.entry.remote else self._contexts.config(candidate)
            await load(instance, config, replaced, self._start_worker, self._model_budget, self._limits)
        except ModelError as error:
            if self._backoff.failed_to_load(instance.candidate, error):
                logger.error("%s can't be loaded: %s", instance.version, error)
            if newest and self._current and self._current.drained_for_swap:  # in vain, so it comes back
                self._current = None
            if not self.scan.entry.preload and all(map(self._backoff.is_broken, self.selected)):
                self._warm = bool(self._current and self._current.ready)
            return
        self._backoff.loaded(candidate)
        self._contexts.loaded(candidate, instance.worker.context_length)
        instance.worker.ended.add_done_callback(lambda ended: self._ended(instance, ended.result()))
        if newest:
            self._promote(instance)

    def _outdated(self) -> list[Instance]:
        """The current version, unless the policy keeps it loaded beside a newer one."""
        current, policy = self._current, self.scan.entry.policy
        return [current] if current and current.ready and not (policy and current.candidate in self.selected) else []

    def _promote(self, instance: Instance) -> None:
        current = self._current
        if current is instance or (current and current.ready and current.candidate in self.selected[-1:]):
            return
        if current and current.candidate != instance.candidate:
            logger.info("'%s' is now version %d.", self.name, instance.version.number)
        for old in self._outdated():
            old.retire()
        self._current, self._warm = instance, True

    def _ended(self, instance: Instance, exit_reason: str) -> None:
        if not instance.retired:
            assert instance.loaded_at is not None
            seconds = self._backoff.crashed(instance.candidate, time.monotonic() - instance.loaded_at)
            self.restarts += 1
            logger.error("The worker for %s %s; it starts again in %g s.", instance.version, exit_reason, seconds)
        self._forget(instance)

    def _forget(self, instance: Instance) -> None:
        self.instances.remove(instance)
        instance.ended.set()
        self.reconcile()


async def _is_settled(candidate: Candidate) -> bool:
    if candidate.kind != "converted":
        await asyncio.sleep(_SETTLE_SECONDS)
    with suppress(OSError, ModelError):
        return await asyncio.to_thread(stamp, candidate.version.files) == candidate.stamp
    return False
