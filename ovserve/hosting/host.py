"""All the models of a server. Every protocol reaches them through this."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakKeyDictionary

from ovserve.catalog.entries import Catalog
from ovserve.catalog.scanning import EntryScan, scan_entry
from ovserve.common.manifest import Task
from ovserve.errors import ModelError, RequestError, UnavailableError, UnknownModelError
from ovserve.hosting.lease import Lease, Prepare, Run
from ovserve.hosting.limits import Limits
from ovserve.hosting.memory_monitor import MemoryMonitor
from ovserve.hosting.metrics import Metrics
from ovserve.hosting.model import Model
from ovserve.hosting.model_budget import ModelBudget
from ovserve.hosting.request_budget import Executors, RequestBudget
from ovserve.hosting.worker import StartWorker
from ovserve.repository.names import is_version
from ovserve.repository.repository import Repository
from ovserve.system import posix
from ovserve.worker.client import ProcessWorker

logger = logging.getLogger(__name__)
_RECONCILE_SECONDS = 0.1


class ModelHost:
    def __init__(
        self,
        catalog: Catalog,
        limits: Limits,
        repository: Repository | None = None,
        start_worker: StartWorker = ProcessWorker.start,
    ) -> None:
        """It has a `repository` if it offers all of that, and then clients may pull into it."""
        self.repository, self._start_worker = repository, start_worker
        self.models: dict[str, Model] = {}
        self.draining = False
        self.limits, self.request_budget = limits, RequestBudget(limits.budget_seconds)
        self.metrics = Metrics(self.models, self.request_budget)
        self._catalog, self._model_budget = catalog, ModelBudget(limits, self.request_budget)
        self.memory_monitor, self._executors = (
            MemoryMonitor(self._model_budget, self.request_budget),
            WeakKeyDictionary[Model, Executors](),
        )
        self.memory_monitor.check()
        self._leaving: dict[Model, asyncio.Task[None]] = {}
        self._reported: set[str] = set()
        self._scanning, self._scanned_at = asyncio.Lock(), 0.0
        self._background_tasks: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> bool:
        return (
            bool(self._background_tasks) and not self.draining and all(model.healthy for model in self.models.values())
        )

    async def start(self) -> None:
        await self.scan()
        self._background_tasks = [
            asyncio.create_task(task) for task in (self._reconcile(), self._poll(), self.memory_monitor.run())
        ]

    async def settled(self) -> None:
        for model in list(self.models.values()):
            await model.settled()

    async def scan(self) -> bool:
        """Look at the disk. True if anything has changed; a catalog that can't be read changes nothing."""
        asked_at = time.monotonic()
        async with self._scanning:
            if self._scanned_at > asked_at:  # one that began after the asking has just finished
                return False
            self._scanned_at = time.monotonic()
            scans = await asyncio.to_thread(lambda: [scan_entry(entry) for entry in self._catalog()])
            self._report({problem for found in scans for problem in found.problems})
            return self._update({s.entry.name: s for s in scans if s.present or s.entry.preload})

    async def offered(self) -> list[Model]:
        await self._refresh()
        return [model for _, model in sorted(self.models.items()) if model.default]

    async def find(self, reference: str | None) -> tuple[Model, int | None]:
        """`name` or `name@2`. A name is only ever a key, never a path."""
        with suppress(UnknownModelError, RequestError):
            return self._find(reference)
        await self._refresh()  # it may have been pulled a moment ago
        return self._find(reference)

    @asynccontextmanager
    async def use(self, reference: str | None, task: Task | None = None) -> AsyncIterator[Lease]:
        """One request's hold on a loaded version."""
        arrived, (model, number) = time.monotonic(), await self.find(reference)
        with self.metrics.request(model.name), self.request_budget.account() as account:
            if self.draining:
                raise UnavailableError("The server is shutting down.")
            with model.admitted(1):
                async with model.use(number) as instance:
                    if task not in (None, instance.task):
                        raise RequestError(f"'{model.name}' is a model for {instance.task}, not for {task}.", "model")
                    if model not in self._executors:
                        self._executors[model] = Executors("prompts")
                    yield Lease(model, instance, account, self._executors[model], self.metrics, arrived, self.limits)

    @asynccontextmanager
    async def generate(self, reference: str | None, prepare: Prepare) -> AsyncIterator[Run]:
        async with self.use(reference, "generation") as lease, lease.generate(prepare) as run:
            yield run

    async def drain(self) -> None:
        """Refuse new requests, and give the others time to finish."""
        self.draining, deadline = True, time.monotonic() + self.limits.drain_seconds
        while time.monotonic() < deadline and any(model.sequences for model in (*self.models.values(), *self._leaving)):
            await asyncio.sleep(_RECONCILE_SECONDS / 10)

    async def close(self) -> None:
        self.draining = True
        for task in self._background_tasks:
            task.cancel()
        models = [*self.models.values(), *self._leaving]
        unloading = asyncio.gather(*(model.unload() for model in models))
        await asyncio.sleep(0)  # so that no end is taken for a crash
        for instance in self._model_budget.instances:
            instance.worker.close()
        await unloading

    def _find(self, reference: str | None) -> tuple[Model, int | None]:
        if not reference and len(self.models) != 1:
            raise RequestError("`model` is required.", "model")
        name, at, version = (reference or next(iter(self.models))).partition("@")
        if name not in self.models and not posix.LINUX:  # there `org/x` is stored as `Org/x` if `Org` came first
            name = next((offered for offered in self.models if offered.casefold() == name.casefold()), name)
        if name not in self.models or (at and not is_version(version)):
            names = ", ".join(sorted(self.models)) or "none"
            raise UnknownModelError(f"'{(reference or name)[:200]}' is not served here; the models are {names}.")
        self.models[name].find(number := int(version) if at else None)
        return self.models[name], number

    def _update(self, scans: dict[str, EntryScan]) -> bool:
        changed = scans != {name: model.scan for name, model in self.models.items()}
        for name in self.models.keys() - scans.keys():
            logger.info("'%s' is no longer on offer.", name)
            model = self.models.pop(name)
            self._leaving[model] = asyncio.create_task(model.unload())
        self._leaving = {model: task for model, task in self._leaving.items() if not task.done()}
        self._model_budget.shared = len(scans) > 1 or any(s.entry.policy and len(s.present) > 1 for s in scans.values())
        for name, found in scans.items():
            if name not in self.models:
                self.models[name] = Model(found, self._start_worker, self._model_budget, self.limits)
            self.models[name].scan = found
        return changed

    def _report(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._reported):
            logger.warning("%s", problem)
        self._reported = problems

    async def _refresh(self) -> None:
        try:
            if self.limits.poll_seconds:
                await self.scan()
        except (ModelError, OSError) as error:
            self._report(self._reported | {f"{error} The models stay as they were."})

    async def _poll(self) -> None:
        while self.limits.poll_seconds:
            await asyncio.sleep(self.limits.poll_seconds)
            await self._refresh()

    async def _reconcile(self) -> None:
        while not self.draining:
            for model in self.models.values():
                model.reconcile()
            await asyncio.sleep(_RECONCILE_SECONDS)
