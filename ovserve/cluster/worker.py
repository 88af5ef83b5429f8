"""A whole cluster, as one worker of the server that takes its requests."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import replace

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ovserve.backends.backend import GenerationBackend, Needs, Tensors
from ovserve.backends.opening import is_native, open_backend
from ovserve.cluster.application import build_application
from ovserve.cluster.calls import ReplicaClient
from ovserve.cluster.config import Cluster
from ovserve.cluster.hints import prompt_hint
from ovserve.cluster.replicas import Assignment, Report
from ovserve.common.config import ModelConfig
from ovserve.common.events import Cancel, Deliver, Prompt
from ovserve.common.manifest import read_manifest
from ovserve.common.request import SamplingParams
from ovserve.common.status import Status
from ovserve.common.tensors import Signature, Tensor
from ovserve.errors import EngineError, ModelError, RequestError, reason_for
from ovserve.repository.layouts import Version
from ovserve.worker.messages import Loaded, Opened

_POLL_SECONDS, _ANSWER_SECONDS = 1, 5
_NOTHING = Needs(0, 0)


class ClusterWorker:
    held = 0

    def __init__(self, cluster: Cluster, hang_seconds: float) -> None:
        self.context_length, self.lacks, self.status, self.available = 0, frozenset[str](), Status(), False
        self.signature: Signature | None = None
        self.replicas: Mapping[tuple[str, str], Status] = {}
        self._cluster, self._hang_seconds, self._closing = cluster, hang_seconds, asyncio.Event()
        self._deploying: asyncio.Task[str] | None = None  # gives the application's name
        self._streams: dict[asyncio.Task[None], Deliver] = {}
        self._reports: dict[str, list[Report]] = {role: [] for role in cluster.roles}
        self._monitor: asyncio.Task[None] | None = None
        self.ended = asyncio.create_task(self._end())

    @classmethod
    async def start(cls, cluster: Cluster, hang_seconds: float) -> "ClusterWorker":
        return cls(cluster, hang_seconds)

    async def open(self, version: Version, config: ModelConfig, ram: int) -> Opened:
        backend, topology = await asyncio.to_thread(open_backend, version, config), self._cluster.topology
        if not isinstance(backend, GenerationBackend):
            raise ModelError(f"{version} is a model for {backend.task}; a cluster serves only generation.")
        if len(self._cluster.roles) > 1 and not is_native(version, config.generation):
            raise ModelError(
                f"{version} runs on openvino-genai, which can be aggregated or routed, but not {topology}."
            )
        if "encode" in self._cluster.roles and not read_manifest(backend.text_folder).images:
            raise ModelError(f"{version} takes no images, so {topology} would have nothing to encode.")
        self._assignment = Assignment(
            replace(version, folder=version.folder.absolute()),
            version.manifest.digest if version.kind == "converted" else None,
            config.generation,
            cpus=0,
            local_tokens=self._cluster.local_prompt_tokens,
            hang_seconds=self._hang_seconds,
        )
        return Opened(backend.task, backend.text_folder, _NOTHING)

    async def load(self, ram: int, limit: int, on_gpu: int = 0) -> Loaded:
        name = re.sub(r"\W+", "-", f"ovserve-{self._assignment.version.name}")
        target = serve.RunTarget(build_application(self._cluster, self._assignment), name, route_prefix=None)
        self._deploying = asyncio.create_task(asyncio.to_thread(_deploy, target))
        await asyncio.shield(self._deploying)
        # Serve's own waiting can't be interrupted, and may be for a node that never comes.
        while not await asyncio.to_thread(_is_running, name):
            await asyncio.sleep(_POLL_SECONDS / 10)
        self._handles: dict[str, DeploymentHandle] = {
            role: serve.get_deployment_handle(role, name) for role in self._cluster.roles
        }
        self._client = ReplicaClient(next(iter(self._handles.values())), "generate", self._hang_seconds)
        await self._poll()
        if not self.available:
            raise ModelError("The replicas started, but don't answer.")
        self._monitor = asyncio.create_task(self._keep_polling())
        return Loaded(_NOTHING, self.context_length, self.lacks)

    def submit(self, prompt: Prompt, options: SamplingParams, index: int, deliver: Deliver) -> Cancel:
        async def stream() -> None:
            events = self._client.stream(prompt, options, index, hint=prompt_hint(prompt, options.cache_salt))
            try:
                async with aclosing(events):
                    async for event in events:
                        deliver(event)
            except (EngineError, RequestError) as error:
                deliver(error)
            except Exception as error:
                deliver(EngineError(f"The cluster failed: {reason_for(error)}."))

        self._streams[task := asyncio.create_task(stream())] = deliver
        task.add_done_callback(self._streams.pop)
        return task.cancel

    async def call(self, inputs: Mapping[str, Tensor]) -> Tensors:
        raise RequestError("A cluster serves only generation.", "model")

    def close(self) -> None:
        self._closing.set()

    async def _end(self) -> str:
        await self._closing.wait()
        if self._monitor:
            self._monitor.cancel()
        for task, deliver in self._streams.items():
            task.cancel()
            deliver(EngineError("The model's worker ended before the reply did."))
        if self._deploying:
            with suppress(RayError, RayServeException):  # Ray itself has gone
                await asyncio.to_thread(serve.delete, await self._deploying)
        return "was stopped"

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._poll()

    async def _poll(self) -> None:
        await asyncio.gather(*map(self._ask_for_reports, self._handles))
        reports = self._reports
        self.available = all(reports.values())
        self.replicas = {(role, report.name): report.status for role, own in reports.items() for report in own}
        if first := next(iter(reports.values())):
            self.status, self.lacks = _total([report.status for report in first]), first[0].lacks
        lengths = [report.context_length for own in reports.values() for report in own if report.context_length]
        self.context_length = min(lengths, default=self.context_length)

    async def _ask_for_reports(self, role: str) -> None:
        try:
            asking = self._handles[role].broadcast("report")
            answers = await asking.results_async(return_exceptions=True, timeout_s=_ANSWER_SECONDS)
            self._reports[role] = [a for a in answers if isinstance(a, Report) and not a.status.faulted]
        except (RayError, RayServeException):  # it has no replica
            self._reports[role] = []
        except TimeoutError:  # one is frozen, and will soon be killed. Which one shows only if it is alone.
            if len(self._reports[role]) == 1:
                self._reports[role] = []


def _deploy(target: serve.RunTarget) -> str:
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    return target.name


def _is_running(application: str) -> bool:
    if not (found := serve.status().applications.get(application)):
        raise ModelError(f"Something else has deleted {application} from Ray Serve.")
    if found.status == "DEPLOY_FAILED":
        tracebacks = "\n".join(deployment.message for deployment in found.deployments.values())
        ours = re.findall(r"\.ModelError: (.*)", tracebacks)
        raise ModelError(ours[0] if ours else "A replica can't start; the log above says why.")
    return found.status == "RUNNING"


def _total(statuses: list[Status]) -> Status:
    return Status(
        running=sum(status.running for status in statuses),
        waiting=sum(status.waiting for status in statuses),
        cache_usage=max(status.cache_usage for status in statuses),
        leaks=sum(status.leaks for status in statuses),
        drafted=sum(status.drafted for status in statuses),
        accepted=sum(status.accepted for status in statuses),
    )
