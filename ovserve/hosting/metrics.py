"""Prometheus metrics. Labels are only ever the names of models on offer."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager

from aiohttp.web import HTTPClientError
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ovserve.chat.replies import Delta
from ovserve.errors import OverloadedError, RequestError
from ovserve.hosting.instance import Instance
from ovserve.hosting.model import Model
from ovserve.hosting.request_budget import RequestBudget

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_OUTCOMES = (
    ((asyncio.CancelledError, GeneratorExit, ConnectionError), "cancelled"),
    (OverloadedError, "rejected"),
    ((RequestError, HTTPClientError), "invalid"),
    (BaseException, "failed"),
)


class Metrics:
    def __init__(self, models: Mapping[str, Model], budget: RequestBudget) -> None:
        self._models, self._budget, self._registry = models, budget, CollectorRegistry()
        self.unqueued = defaultdict[str, int](int)  # sequences past the places that their request takes in the queue
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ovserve_{name}", meaning, ["model", *labels], registry=self._registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"ovserve_{name}_seconds", meaning, ["model"], buckets=_SECONDS, registry=self._registry)

        self._requests = counter("requests", "Requests that have ended", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached or not")
        self._cached = counter("cached_prompt_tokens", "Tokens of prompts that were found in the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of replies")
        self._duration = seconds("request_duration", "From a request's arrival to its end")
        self._first_token = seconds("time_to_first_token", "From a request's arrival, with its time in the queue")
        self._token_time = seconds("time_per_output_token", "Each request's mean, after its first token")

    def text(self) -> bytes:
        return generate_latest(self._registry)

    @contextmanager
    def request(self, model: str) -> Iterator[None]:
        outcome, arrived = "ok", time.monotonic()
        try:
            yield
        except BaseException as error:
            outcome = next(name for kind, name in _OUTCOMES if isinstance(error, kind))
            raise
        finally:
            self._requests.labels(model, outcome).inc()
            self._duration.labels(model).observe(time.monotonic() - arrived)

    async def observe(self, model: str, deltas: AsyncIterator[Delta], arrived: float) -> AsyncGenerator[Delta]:
        generated, first_at, first_reply = self._generated.labels(model), 0.0, 0
        async for delta in deltas:
            if delta.tokens and not first_at:
                first_at = time.monotonic()
                self._first_token.labels(model).observe(first_at - arrived)
            generated.inc(len(delta.tokens))
            first_reply += 0 if delta.index else len(delta.tokens)
            if delta.finish_reason and not delta.index and first_reply > 1:
                self._token_time.labels(model).observe((time.monotonic() - first_at) / (first_reply - 1))
            if delta.usage:
                self._prompt.labels(model).inc(delta.usage.prompt_tokens)
                self._cached.labels(model).inc(delta.usage.cached_tokens)
            yield delta

    def collect(self) -> Iterator[Metric]:
        restarts = CounterMetricFamily("ovserve_worker_restarts", "Workers that died or hung", labels=["model"])
        waiting = GaugeMetricFamily("ovserve_requests_waiting", "Sequences in the queue", labels=["model"])
        gauges = [GaugeMetricFamily(f"ovserve_{name}", text, labels=["model", "version"]) for name, text in _GAUGES]
        by_replica = [
            GaugeMetricFamily(f"ovserve_replica_{name}", text, labels=["model", "role", "replica"])
            for name, text in _REPLICA_GAUGES
        ]
        for name, model in self._models.items():
            loaded = {i.version.number: i for i in model.instances if i.loaded_at is not None}
            restarts.add_metric([name], model.restarts)
            running = sum(instance.worker.status.running for instance in loaded.values())
            waiting.add_metric([name], max(0, model.sequences + self.unqueued[name] - running))
            for number, instance in loaded.items():
                for gauge, value in zip(gauges, _readings(instance), strict=True):
                    gauge.add_metric([name, str(number)], value)
                for labels, status in instance.worker.replicas.items():
                    for gauge, value in zip(
                        by_replica, (status.running + status.waiting, status.computed), strict=True
                    ):
                        gauge.add_metric([name, *labels], value)
        yield from (restarts, waiting, *gauges, *by_replica)
        for name, meaning, value in (
            ("request_memory_bytes", "RAM that is set aside for requests and connections", self._budget.used),
            ("request_memory_limit_bytes", "RAM that they may have", self._budget.capacity),
            ("requests_waiting_for_memory", "Requests that wait for some", self._budget.waiting),
        ):
            yield GaugeMetricFamily(f"ovserve_{name}", meaning, value)


_GAUGES = (
    ("model_ready", "1 for a version that takes requests, and 0 for one that drains"),
    ("requests_running", "Sequences in the batch"),
    ("cache_usage_ratio", "The share of the KV cache that running sequences hold"),
    ("cache_leaks", "KV blocks and state slots that nothing accounted for when the model was last idle; always 0"),
    ("worker_memory_bytes", "RAM that the worker holds, without mapped weights"),
    ("granted_memory_bytes", "RAM that is set aside for the worker"),
    ("drafted_tokens", "Speculative draft tokens that have been verified since the worker started"),
    ("accepted_tokens", "Those of them that were accepted"),
)
_REPLICA_GAUGES = (
    ("requests", "Sequences or images that a cluster's replica is working on"),
    ("computed_tokens", "Tokens that it has computed or encoded since it started"),
)


def _readings(instance: Instance) -> tuple[float, ...]:
    status = instance.worker.status
    return (
        instance.ready,
        status.running,
        status.cache_usage,
        status.leaks,
        instance.worker.held,
        instance.needs.most_ram,
        status.drafted,
        status.accepted,
    )
