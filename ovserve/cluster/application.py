"""Turns a cluster file into an application for Ray Serve."""

import logging
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from ovserve.cluster.config import Cluster, Role, RoleName, even_share
from ovserve.cluster.replicas import Assignment, EncoderReplica, EngineReplica
from ovserve.cluster.router import REPORT_SECONDS, CacheRouter

logger = logging.getLogger(__name__)
# The server bounds the queue, and engines keep their own order, so Ray is to hold nothing back.
_UNBOUNDED = 10_000
# For a replica that is scaled away to finish its replies.
_DRAIN_SECONDS = 600


def build_application(cluster: Cluster, common: Assignment) -> serve.Application:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    default_cpus = even_share([node["CPU"] for node in nodes], cluster) if cluster.address else 1
    deployments: dict[str, serve.Application] = {}
    for name, role in reversed(cluster.roles.items()):
        needs = role.resources | {"CPU": role.cpus or default_cpus}
        if not any(all(node.get(kind, 0) >= amount for kind, amount in needs.items()) for node in nodes):
            logger.warning("[%s] waits for a node that has %s.", name, needs)
        assignment = replace(common, settings=replace(common.settings, **role.settings), cpus=needs["CPU"])
        deployment = serve.deployment(
            **_options(name, role, assignment.cpus, by_cache=cluster.topology != "aggregated")
        )
        deployments[name] = deployment(EncoderReplica if name == "encode" else EngineReplica).bind(
            assignment, **deployments
        )
    return deployments[name]


def _options(name: RoleName, role: Role, cpus: float, *, by_cache: bool) -> dict[str, Any]:
    batch = 1 if name == "encode" else role.max_sequences
    scaling: dict[str, Any] = {"num_replicas": role.replicas}
    if role.most_replicas > role.replicas:
        # Decoding gains from a batch, but one prompt or image alone keeps a device busy.
        target = 2 if name in ("prefill", "encode") else max(1, batch // 4)
        limits = {"min_replicas": role.replicas, "max_replicas": role.most_replicas}
        scaling = {"autoscaling_config": limits | {"target_ongoing_requests": target}}
    return scaling | {
        "name": name,
        "ray_actor_options": {"num_cpus": cpus, "resources": role.resources},
        "max_ongoing_requests": _UNBOUNDED,
        "max_constructor_retry_count": 2,
        "health_check_period_s": 2,
        "health_check_timeout_s": 10,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
        "logging_config": {"log_level": "WARNING", "enable_access_log": False},
        "request_router_config": {
            "request_router_class": CacheRouter,
            "request_router_kwargs": {"batch": batch, "by_cache": by_cache},
            "request_routing_stats_period_s": REPORT_SECONDS,
        },
    }
