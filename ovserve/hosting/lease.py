"""What a request may do with the version that it holds."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from ovserve.backends.backend import Tensors
from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import Completion, Delta, collect
from ovserve.hosting.instance import Instance
from ovserve.hosting.metrics import Metrics
from ovserve.hosting.model import Model
from ovserve.repository.layouts import Version
from ovserve.tensors import Tensor

Prepare = Callable[[LoadedModel], Generation]


@dataclass(frozen=True)
class Run:
    version: Version
    generation: Generation
    deltas: AsyncGenerator[Delta]

    async def completion(self) -> Completion:
        return collect([delta async for delta in self.deltas])


@dataclass(frozen=True)
class Lease:
    model: Model
    instance: Instance
    _metrics: Metrics
    _arrived: float
    _reader_seconds: float

    @property
    def version(self) -> Version:
        return self.instance.version

    async def call(self, inputs: Mapping[str, Tensor]) -> Tensors:
        return await self.instance.worker.call(inputs)

    @asynccontextmanager
    async def generate(self, prepare: Prepare) -> AsyncIterator[Run]:
        """`prepare` runs on a thread. Leaving the block cancels what is unfinished."""
        generation = await asyncio.to_thread(prepare, self.instance.text)
        stream = generation.stream_async(self._reader_seconds)
        with self.model.admitted(generation.sequences - 1, already=1):
            async with (
                aclosing(stream),
                aclosing(self._metrics.observe(self.model.name, stream, self._arrived)) as deltas,
            ):
                yield Run(self.version, generation, deltas)
