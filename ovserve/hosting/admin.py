"""Admin operations: pulls and deletes models in a running server's repository."""

import asyncio
import logging
import sys
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncGenerator
from contextlib import nullcontext, suppress

from ovserve.errors import EngineError, ModelError, RequestError, last_words
from ovserve.hosting.host import ModelHost
from ovserve.repository import names
from ovserve.repository.repository import Repository
from ovserve.system import posix

logger = logging.getLogger(__name__)
_TICK_SECONDS = 5


async def pull(host: ModelHost, hub_id: str) -> AsyncGenerator[None]:
    """Ticks until it is done. Closing this stops the pull, and the next one resumes it."""
    root = _repository(host).root.absolute()
    if not names.is_name(hub_id):
        raise RequestError("Name a model by its Hugging Face id, such as Qwen/Qwen3.5-4B.", "model")
    # It has a process of its own, to spare the server's memory; and an empty folder, so that no id names a local one.
    # Windows can't remove that folder until a pull that was stopped has ended.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        command = [sys.executable, "-P", "-m", "ovserve", "pull", hub_id, "--if-changed", "--repo", str(root)]
        process = await asyncio.create_subprocess_exec(*command, cwd=empty, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE)
        finishing = asyncio.create_task(process.communicate())
        try:
            while not finishing.done():
                yield
                await asyncio.wait([finishing], timeout=_TICK_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise EngineError(f"{last_words(finishing.result()[1], process.returncode).removeprefix('ovserve: ')}.")
    if warnings := finishing.result()[1].decode(errors="replace").strip():
        logger.warning("%s", warnings)
    logger.info("Pulled %s for a client.", hub_id)
    await host.scan()


async def remove(host: ModelHost, reference: str) -> None:
    """Requests that are running finish."""
    repository = _repository(host)
    model, _ = await host.find(reference)
    # Windows deletes no file that is open.
    async with model.unloaded() if posix.WINDOWS else nullcontext():
        try:
            removed = await asyncio.to_thread(repository.remove, reference)
        except (ModelError, OSError) as error:
            raise EngineError(str(error)) from error
        logger.info("Removed %s for a client.", ", ".join(map(str, removed)))
        await host.scan()


def _repository(host: ModelHost) -> Repository:
    if host.repository is None:
        raise RequestError("This server offers only the models that it was started with.", "model")
    return host.repository
