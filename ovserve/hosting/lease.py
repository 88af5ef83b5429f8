"""What a request may do with the version that it holds."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ovserve.backends.backend import Tensors
from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import Completion, Delta, collect
from ovserve.common.tensors import Tensor
from ovserve.errors import OverloadedError
from ovserve.hosting import costs
from ovserve.hosting.instance import Instance
from ovserve.hosting.limits import Limits
from ovserve.hosting.metrics import Metrics
from ovserve.hosting.model import Model
from ovserve.hosting.request_budget import Account, Executors
from ovserve.repository.layouts import Version

T = TypeVar("T")
Prepare = Callable[[LoadedModel], Generation]
# A reply that has begun isn't given up for this much.
_SURE_REPLY_BYTES = 2 << 20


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
    _account: Account
    _executors: Executors
    _metrics: Metrics
    _arrived: float
    _limits: Limits

    @property
    def version(self) -> Version:
        return self.instance.version

    async def read(self, work: Callable[[LoadedModel], T]) -> T:
        """On one of the model's own threads. It is run again if it had to wait for memory."""
        return await self._account.run(lambda: work(self.instance.text), self._executors)

    async def call(self, inputs: Mapping[str, Tensor]) -> Tensors:
        worker, account = self.instance.worker, self._account
        assert worker.signature
        worker.signature.check(inputs)
        running, staying = costs.of_call(self.instance.task, worker.signature, inputs)
        await account.reserve(running)
        outputs = await worker.call(inputs)
        account.refund(running)
        account.overdraw(max(staying, sum(len(tensor.data) for tensor in outputs.values())))
        account.settle()
        return outputs

    @asynccontextmanager
    async def generate(self, prepare: Prepare) -> AsyncIterator[Run]:
        """`prepare` is run as by `read`. Leaving the block cancels what is unfinished."""
        generation = await self.read(prepare)
        with self._queued(generation.sequences):
            await self._account.reserve(costs.of_generation(generation))
            stream = generation.stream_async(self._limits.reader_seconds)
            async with (
                aclosing(stream),
                aclosing(self._metrics.observe(self.model.name, stream, self._arrived)) as observed,
                aclosing(observed if self._account.streams else self._piling_up(observed)) as deltas,
            ):
                yield Run(self.version, generation, deltas)

    @contextmanager
    def _queued(self, sequences: int) -> Iterator[None]:
        """One request takes at most an eighth of the places, and the last quarter is for requests of one sequence."""
        model, places = self.model, self.instance.candidate.config.concurrency + self._limits.max_queue
        more = min(sequences - 1, places // 8)
        if sequences > 1 and model.sequences > 1 and model.sequences + more > places * 3 / 4:
            raise OverloadedError(f"The queue for '{model.name}' has no room for {sequences}; try again shortly.")
        unqueued = self._metrics.unqueued
        with model.admitted(more, already=1):
            unqueued[model.name] += sequences - 1 - more
            try:
                yield
            finally:
                unqueued[model.name] -= sequences - 1 - more

    async def _piling_up(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta]:
        """It can't wait for memory, as the model goes on meanwhile."""
        piled = 0
        async for delta in deltas:
            piled += (size := costs.of_delta(delta))
            (self._account.overdraw if piled < _SURE_REPLY_BYTES else self._account.spend)(size)
            yield delta
