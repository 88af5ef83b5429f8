"""The models that a server offers, each loaded into a worker process on first use."""

import asyncio
from pathlib import Path

from ovserve.chat.model import LoadedModel
from ovserve.errors import RequestError, UnknownModelError
from ovserve.repository.repository import Repository, Version
from ovserve.settings import Settings
from ovserve.worker.client import WorkerEngine


class ModelHost:
    def __init__(self, repository: Repository, settings: Settings, chosen: list[Version] | None = None) -> None:
        """With no models chosen, the whole repository is on offer."""
        self._repository, self._settings = repository, settings
        self._chosen = chosen or []
        self._loads: dict[Path, asyncio.Task[LoadedModel]] = {}
        # Caches are sized from the memory that earlier loads have left.
        self._one_at_a_time = asyncio.Lock()

    def offered(self) -> dict[str, Version]:
        """The version that each bare name stands for."""
        versions = sorted(self._chosen or self._repository.versions(), key=lambda version: version.number)
        return {version.name: version for version in versions}

    def find(self, reference: str | None) -> Version:
        if not reference:
            if len(offered := self.offered()) != 1:
                raise RequestError("`model` is required.", "model")
            return next(iter(offered.values()))
        if not self._chosen:
            return self._repository.find(reference)
        offered = self.offered() | {str(version): version for version in self._chosen}
        if reference in offered:
            return offered[reference]
        if reference.partition("@")[0] in offered:
            return self._repository.find(reference)
        raise UnknownModelError(f"'{reference}' is not served here; the models are {', '.join(self.offered())}.")

    async def load(self, version: Version) -> LoadedModel:
        load = self._loads.get(version.folder)
        if load is None or (load.done() and not load.result().engine.alive):
            self._loads[version.folder] = asyncio.create_task(self._load(version.folder))
        # A client that leaves must not cancel a load that others wait for.
        return await asyncio.shield(self._loads[version.folder])

    async def load_chosen(self) -> None:
        for version in self._chosen:
            await self.load(version)

    async def close(self) -> None:
        for loaded in await asyncio.gather(*self._loads.values(), return_exceptions=True):
            if isinstance(loaded, LoadedModel):
                await asyncio.to_thread(loaded.close)

    async def _load(self, folder: Path) -> LoadedModel:
        try:
            async with self._one_at_a_time:
                return await asyncio.to_thread(lambda: LoadedModel(folder, WorkerEngine(folder, self._settings)))
        except Exception:
            del self._loads[folder]  # the next request tries again
            raise
