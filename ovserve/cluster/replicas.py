"""What runs in Ray Serve's replicas: an engine, or the vision stage alone."""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica
from ray.serve._private.constants import RAY_SERVE_USE_GRPC_BY_DEFAULT
from ray.serve.handle import DeploymentHandle

from ovserve.backends.backend import GenerationBackend, choose_device
from ovserve.backends.opening import is_native, open_genai, open_native
from ovserve.cluster.affinity import Hint, PrefixHash
from ovserve.cluster.calls import ReplicaClient, relay
from ovserve.cluster.guard import start_guard
from ovserve.cluster.hints import entry_hashes, image_hashes, image_hint, prompt_hint
from ovserve.common.config import EngineConfig
from ovserve.common.events import Cancel, Image, LocalEngine, Prompt
from ovserve.common.request import SamplingParams
from ovserve.common.status import Status
from ovserve.engine.cache.prefix_cache import Entry
from ovserve.engine.handoff import Handoff, RemoteWorkers
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ContextLengthError, EngineError, ModelError, RequestError, reason_for
from ovserve.repository.layouts import Version
from ovserve.system.logs import start_logging
from ovserve.system.machine import available_cores, usable_memory

if TYPE_CHECKING:
    from ovserve.engine.engine import Engine

logger = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
Deliver = Callable[[Any], None]


@dataclass(frozen=True)
class Assignment:
    version: Version
    digest: str | None  # of a converted model's files on the server
    settings: EngineConfig
    cpus: float
    local_tokens: int
    hang_seconds: float


@dataclass(frozen=True)
class Report:
    name: str
    status: Status
    context_length: int = 0
    lacks: frozenset[str] = frozenset()


class EngineReplica:
    """It decodes or prefills as it is asked, and uses the remote prefill and encode roles that it is given."""

    async def __init__(  # type: ignore[misc]
        self, assignment: Assignment, prefill: DeploymentHandle | None = None, encode: DeploymentHandle | None = None
    ) -> None:
        self._name, self._loop, self._hang_seconds = _own_name(), asyncio.get_running_loop(), assignment.hang_seconds
        self._prefiller = prefill and ReplicaClient(prefill, "prefill", assignment.hang_seconds)
        self._encoder = encode and ReplicaClient(encode, "encode", assignment.hang_seconds)
        self._hashes: dict[Entry, set[PrefixHash]] = {}
        remote = RemoteWorkers(
            self._encode if encode else None, self._prefill if prefill else None, assignment.local_tokens
        )
        self._engine, self._native = await asyncio.to_thread(_load_engine, assignment, remote)
        start_guard()

    async def generate(self, prompt: Prompt, options: SamplingParams, index: int, hint: Hint) -> AsyncGenerator[Any]:
        async with aclosing(self._relay(prompt, partial(self._engine.submit, prompt, options, index))) as batches:
            async for batch in batches:
                yield batch

    async def prefill(self, prompt: Prompt, start: int, hint: Hint) -> AsyncGenerator[Any]:
        assert self._native
        async with aclosing(self._relay(prompt, partial(self._native.prefill, prompt, hint.salt, start))) as batches:
            async for batch in batches:
                yield batch

    async def report(self) -> Report:
        return Report(self._name, self._engine.status(), self._engine.context_length, self._engine.lacks)

    async def record_routing_stats(self) -> dict[str, Any]:
        entries = list(self._native.cache.prefixes.entries) if self._native else []
        self._hashes = {entry: self._hashes.get(entry) or entry_hashes(entry) for entry in entries}
        return {"hashes": frozenset[PrefixHash]().union(*self._hashes.values())}

    async def check_health(self) -> None:
        _end_if_failed(self._engine.status(), self._hang_seconds)

    def _relay(self, prompt: Prompt, start: Callable[[Deliver], Cancel]) -> AsyncGenerator[Any]:
        def checked(deliver: Deliver) -> Cancel:
            # A replica that was added later may have less memory than the server knows of.
            if len(prompt.tokens) < (context := self._engine.context_length):
                return start(deliver)
            deliver(RequestError(str(ContextLengthError(len(prompt.tokens), context))))
            return lambda: None

        return relay(self._name, checked)

    def _prefill(self, prompt: Prompt, salt: str, start: int) -> Future[Handoff]:
        assert self._prefiller
        asking = self._prefiller.result(prompt, start, hint=prompt_hint(prompt, salt))
        return asyncio.run_coroutine_threadsafe(asking, self._loop)

    def _encode(self, image: Image) -> Future[np.ndarray]:
        assert self._encoder
        return asyncio.run_coroutine_threadsafe(self._encoder.result(image, hint=image_hint(image)), self._loop)


class EncoderReplica:
    def __init__(self, assignment: Assignment) -> None:
        settings, self._name = _prepare(assignment), _own_name()
        # The backend's own stored model has mapped every stage, so only its folder is kept.
        folder = open_native(assignment.version, replace(settings, device="CPU")).text_folder
        self._encoder = ImageEncoder(stored := StoredModel(folder), settings, choose_device(settings.device)[0])
        self._encoder.load()
        self._watch, self._watching = stored.watch(), threading.Lock()
        self._hang_seconds = assignment.hang_seconds
        self._unfinished: set[Future[np.ndarray]] = set()
        start_guard()

    async def encode(self, image: Image, hint: Hint) -> AsyncGenerator[Any]:
        async with aclosing(relay(self._name, partial(self._start, image))) as batches:
            async for batch in batches:
                yield batch

    async def report(self) -> Report:
        return Report(self._name, self._status())

    async def check_health(self) -> None:
        await asyncio.to_thread(self._damage)
        _end_if_failed(self._status(), self._hang_seconds)

    async def record_routing_stats(self) -> dict[str, Any]:
        hashes = (image_hashes(*image) for image in self._encoder.kept)
        return {"hashes": frozenset[PrefixHash]().union(*hashes)}

    def _status(self) -> Status:
        seconds, faulted = self._encoder.clock.seconds, bool(self._watch.damaged)
        return Status(seconds, len(self._unfinished), faulted=faulted, computed=self._encoder.computed)

    def _start(self, image: Image, deliver: Deliver) -> Cancel:
        def finish(future: Future[np.ndarray]) -> None:
            self._unfinished.discard(future)
            if not future.cancelled():
                error = future.exception() or self._damage()
                deliver(EngineError(f"{reason_for(error)}.") if error else future.result())

        self._unfinished.add(future := self._encoder.encode(image))
        future.add_done_callback(finish)
        return future.cancel

    def _damage(self) -> EngineError | None:
        try:
            with self._watching:
                self._watch.check()
        except EngineError as error:
            return error
        return None


def _end_if_failed(status: Status, hang_seconds: float) -> None:
    if status.faulted or status.step_seconds > hang_seconds:
        logger.error("The engine has failed or hung, so this worker ends.")
        os._exit(1)  # Ray would first wait for its requests


def _load_engine(assignment: Assignment, remote: RemoteWorkers) -> tuple[LocalEngine, "Engine | None"]:
    """The engine, and the same again if it is our own, which alone can prefill for others and show its prefix cache."""
    version, settings = assignment.version, _prepare(assignment)
    ram = usable_memory(settings.memory_limit)

    def share_of_gpu(backend: GenerationBackend) -> int:
        return int(backend.needs(ram).gpu_size * _share_of_node(assignment))

    if is_native(version, settings):
        native = open_native(version, settings)
        engine = native.start(ram, remote, on_gpu=share_of_gpu(native))
        return engine, engine
    genai = open_genai(version, settings)
    return genai.start(ram, on_gpu=share_of_gpu(genai)), None


def _prepare(assignment: Assignment) -> EngineConfig:
    """By default a replica has the same share of its node's cores and memory as it has of the node's CPUs in Ray."""
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]  # Numba would import it, for nothing
    start_logging(logging.INFO)
    _stay_on_loopback()
    folder, settings = assignment.version.folder, assignment.settings
    node, share = _own_node(), _share_of_node(assignment)
    if not folder.exists() or (assignment.digest and assignment.version.manifest.digest != assignment.digest):
        raise ModelError(f"{node['NodeManagerHostname']} must have the server's copy of {folder}, at that path.")
    return replace(
        settings,
        threads=settings.threads or max(1, int(available_cores() * share)),
        memory_limit=settings.memory_limit or int(node["Resources"]["memory"] * share),
    )


def _own_node() -> dict[str, Any]:
    return next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())


def _share_of_node(assignment: Assignment) -> float:
    return min(1, assignment.cpus / _own_node()["Resources"]["CPU"])


def _stay_on_loopback() -> None:
    """Once a replica is built, Serve opens a port for it on every interface, which calls use only if told to."""
    if not RAY_SERVE_USE_GRPC_BY_DEFAULT or ray.util.get_node_ip_address() == _LOOPBACK:
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, f"{_LOOPBACK}:0")


def _own_name() -> str:
    return serve.get_replica_context().replica_id.unique_id
