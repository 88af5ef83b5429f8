"""A model that has a graph of ours, from its folder to a running engine."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ovserve.backends.backend import GenerationBackend, Needs
from ovserve.common.config import EngineConfig
from ovserve.common.events import warm_up
from ovserve.converters.source import FolderSource
from ovserve.engine.engine import Engine
from ovserve.engine.handoff import RemoteWorkers
from ovserve.engine.stored_model import StoredModel
from ovserve.placement.contexts import steady_context
from ovserve.placement.gpus import find_gpu
from ovserve.placement.loader import Loader
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import measure_stored
from ovserve.repository.derived import derived

logger = logging.getLogger(__name__)


class NativeBackend(GenerationBackend):
    def __init__(self, folder: Path, settings: EngineConfig) -> None:
        self.text_folder = folder
        self.stored, self._settings = StoredModel(folder), settings
        self._size, self._gpu = measure_stored(self.stored), find_gpu(settings.device)
        self._unfixed = settings.context_ceiling

    def loader(self, ram: int, on_gpu: int = 0) -> Loader:
        return Loader(self.stored, Planner.here(self._size, self._settings, ram, self._gpu, on_gpu))

    def needs(self, ram: int) -> Needs:
        """A server first asks with all of its RAM, and that fixes a context which has only a ceiling."""
        if self._unfixed:
            context, self._unfixed = steady_context(self._size, self._settings, ram, self._gpu), False
            self._settings = replace(self._settings, context_length=context)
        host, *devices = self.loader(ram).planner.plan().memories
        least = max(host.total, host.peak)
        most = max(least, host.loaded + host.mapped + host.caches + host.vision + host.grammars)
        if self._gpu and devices:
            working = self.loader(ram, on_gpu=1).planner.plan().memories[1].total
            more = devices[0].total - working
            return Needs(least, most, self._gpu.device, working, devices[0].available, more, host.least)
        return Needs(least, most, whole_context=host.least)

    def start(self, ram: int, helpers: RemoteWorkers | None = None, *, on_gpu: int = 0) -> Engine:
        if ignored := self._settings.plugin_config:
            logger.warning("plugin_config (%s) has no effect on ovserve's own engine.", ", ".join(ignored))
        runner, plan = self.loader(ram, on_gpu).load()
        engine = Engine(
            self.stored, runner, plan.capacity, plan.context_length, self._settings, helpers or RemoteWorkers()
        )
        warm_up(engine, self.stored.folder)
        devices = Counter(plan.gpu if stage.offloaded else "the CPU" for stage in plan.stages)
        logger.info(
            "%s has %s: a context of %d tokens, %d clients at once",
            *(self.stored.folder, " and ".join(f"{count} stages on {name}" for name, count in devices.items())),
            *(plan.context_length, plan.clients),
        )
        return engine


def adopted(export: FolderSource) -> Path:
    """An export's weights in our stages, which load one at a time."""

    def adopt(folder: Path) -> None:
        from ovserve.converters.convert import convert  # only the first load needs it

        convert(export, None, folder)

    return derived(export, "adopted", adopt)
