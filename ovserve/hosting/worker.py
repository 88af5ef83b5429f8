"""What a host needs of whatever runs a version: a process on this machine, or a cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from ovserve.backends.backend import Tensors
from ovserve.common.config import ModelConfig
from ovserve.common.events import TokenEngine
from ovserve.common.status import Status
from ovserve.common.tensors import Signature, Tensor
from ovserve.repository.layouts import Version
from ovserve.worker.messages import Loaded, Opened


class Worker(TokenEngine, Protocol):
    """It lives on the event loop. Once loaded it generates, or takes calls if it has a signature."""

    signature: Signature | None
    status: Status
    replicas: Mapping[tuple[str, str], Status]  # a cluster's, by role and name
    available: bool  # it could answer now
    ended: asyncio.Task[str]  # its result says how

    @property
    def held(self) -> int:
        """Bytes of this machine's RAM that its end would free."""

    async def open(self, version: Version, config: ModelConfig, ram: int) -> Opened: ...

    async def load(self, ram: int, limit: int, on_gpu: int = 0) -> Loaded: ...

    async def call(self, inputs: Mapping[str, Tensor]) -> Tensors: ...


StartWorker = Callable[[float], Awaitable[Worker]]  # given the seconds after which a step counts as hung
