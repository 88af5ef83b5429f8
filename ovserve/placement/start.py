"""From a model's folder to a running engine."""

import logging
import queue
import time
from collections import Counter
from pathlib import Path

from ovserve.engine.engine import Engine
from ovserve.engine.events import Sampled
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import EngineError, ModelError
from ovserve.placement import machine
from ovserve.placement.gpus import find_gpu
from ovserve.placement.loader import Loader
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import measure_stored
from ovserve.request import Options
from ovserve.settings import Settings

logger = logging.getLogger(__name__)


def loader_for(stored: StoredModel, settings: Settings) -> Loader:
    ram = machine.usable_memory(settings.memory_limit)
    return Loader(stored, Planner(measure_stored(stored), settings, ram, find_gpu(settings.device)))


def start_engine(folder: Path, settings: Settings) -> Engine:
    started, stored = time.monotonic(), StoredModel(folder)
    runner, plan = loader_for(stored, settings).load()
    engine = Engine(stored, runner, plan.capacity, plan.context_length)

    # The first step compiles what is left, and shows a broken model now rather than to a client.
    first: queue.SimpleQueue[Sampled | EngineError] = queue.SimpleQueue()
    engine.submit([0], Options(max_tokens=1), 0, first.put)
    if isinstance(event := first.get(), EngineError):
        engine.close()
        raise ModelError(f"{folder} loaded, but can't run: {event}")
    devices = Counter(plan.gpu if stage.device == "GPU" else "the CPU" for stage in plan.stages)
    logger.info(
        "Loaded %s in %.1f s, with %s: a context of %d tokens, %d clients at once",
        *(folder, time.monotonic() - started, " and ".join(f"{n} stages on {name}" for name, n in devices.items())),
        *(plan.context_length, plan.clients),
    )
    return engine
