"""Both ends of a call to a replica. Each is a stream that is never silent for long, so no caller hangs."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ovserve.cluster.affinity import Hint
from ovserve.common.events import Cancel, Sampled
from ovserve.errors import EngineError

logger = logging.getLogger(__name__)
_BEAT_SECONDS, _SILENCE_SECONDS = 2, 10
# A request that itself kills workers must not go on to kill them all.
_ATTEMPTS = 3


async def relay(name: str, start: Callable[[Callable[[Any], None]], Cancel]) -> AsyncGenerator[Any]:
    """The replica's name, and then lists of whatever has been delivered since the last."""
    loop, results = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def deliver(result: object) -> None:
        loop.call_soon_threadsafe(results.put_nowait, result)

    cancel = start(deliver)
    try:
        yield name
        batch: list[Any] = []
        while not (batch and _is_last(batch[-1])):
            batch = []
            with suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_SECONDS):
                    batch.append(await results.get())
            batch += [results.get_nowait() for _ in range(results.qsize())]
            yield batch
    finally:
        cancel()


class ReplicaClient:
    def __init__(self, handle: DeploymentHandle, method: str, timeout: float) -> None:
        """It waits `timeout` seconds for a replica, which may be restarting."""
        self._handle, self._timeout = handle.options(stream=True, method_name=method), timeout
        self._role = handle.deployment_name

    async def stream(self, *arguments: Any, hint: Hint) -> AsyncGenerator[Any]:
        """Until the first result, a replica that is lost is replaced by another."""
        for _ in range(_ATTEMPTS):
            response: Any = self._handle.remote(*arguments, hint=hint)
            name, begun, finished = None, False, False
            try:
                async with asyncio.timeout(self._timeout):
                    name = await anext(response)
                while not finished:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        batch = await anext(response)
                    for result in batch:
                        begun, finished = True, _is_last(result)
                        if isinstance(result, Exception):
                            raise result
                        yield result
                return
            except (RayError, RayServeException, TimeoutError) as error:
                if isinstance(error, TimeoutError) and not name:
                    raise EngineError(f"No {self._role} worker answered in {self._timeout:g} s.") from error
                logger.warning("The %s worker %s was lost (%s).", self._role, name or "chosen", type(error).__name__)
                if begun:
                    raise EngineError("The model's worker ended before the reply did.") from error
                hint = replace(hint, avoid=(*hint.avoid, name or ""))
            finally:
                if not finished:
                    response.cancel()
        raise EngineError(f"{_ATTEMPTS} {self._role} workers were lost before the reply began.")

    async def result(self, *arguments: Any, hint: Hint) -> Any:
        async with aclosing(self.stream(*arguments, hint=hint)) as results:
            return await anext(results)


def _is_last(result: object) -> bool:
    return not isinstance(result, Sampled) or result.finish_reason is not None
