"""Brings an instance from its folder to its first request."""

import asyncio
import logging
import time

from ovserve.chat.model import LoadedModel
from ovserve.common.config import ModelConfig
from ovserve.common.manifest import TEMPLATE
from ovserve.errors import DamagedError, ModelError, reason_for
from ovserve.hosting.instance import Instance
from ovserve.hosting.limits import Limits
from ovserve.hosting.model_budget import ModelBudget
from ovserve.hosting.worker import StartWorker

logger = logging.getLogger(__name__)


async def load(
    instance: Instance,
    config: ModelConfig,
    replaced: list[Instance],
    start_worker: StartWorker,
    model_budget: ModelBudget,
    limits: Limits,
) -> None:
    started, version = time.monotonic(), instance.version
    try:
        instance.worker = worker = await start_worker(limits.hang_seconds)
    except OSError as error:
        raise ModelError(f"No worker can be started for {version}: {error.strerror}.") from error
    worker.ended.add_done_callback(lambda _: model_budget.instances.discard(instance))
    try:
        opened = await worker.open(version, config, model_budget.total)
        instance.task, instance.capabilities = opened.task, {opened.task}
        if opened.text_folder and (opened.text_folder / TEMPLATE).is_file():
            instance.capabilities.add("chat")
        for old in replaced:
            if old.version.folder.exists() and (lost := old.capabilities - instance.capabilities):
                raise DamagedError(
                    f"{version.folder} can't do {min(lost)} as {old.version} does, so it may be half copied; "
                    "finish copying it, or unload and load the model."
                )
        if opened.text_folder:
            instance.text = await asyncio.to_thread(LoadedModel, opened.text_folder, worker, config.generation)
        ram, limit = await model_budget.admit(instance, opened.needs, replaced)
        model_budget.settle(instance, (await worker.load(ram, limit, instance.needs.on_gpu)).needs)
    except BaseException as error:
        worker.close()
        await asyncio.wait([worker.ended])
        model_budget.instances.discard(instance)
        if isinstance(error, Exception) and not isinstance(error, ModelError):  # the tokenizer or the template
            raise ModelError(f"{version.folder} is corrupt ({reason_for(error)}); copy or pull it again.") from error
        raise
    instance.loaded_at = instance.last_used = time.monotonic()
    logger.info("Loaded %s in %.1f s", version, instance.loaded_at - started)
