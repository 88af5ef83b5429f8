"""Starts a Ray of our own, or joins one."""

import logging
import math
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ovserve.cluster.config import Cluster
from ovserve.errors import ModelError, reason_for
from ovserve.system.machine import available_memory

_OBJECT_STORE_SHARE = 0.1


@contextmanager
def connected(cluster: Cluster) -> Iterator[None]:
    """Ray reads its settings as it is imported, so nothing may import it before this."""
    # Whoever can reach a Ray can run code on it.
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0")
    if cluster.address is None:
        os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    elif not (
        {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or (Path.home() / ".ray/auth_token").is_file()
    ):
        raise ModelError(f"Joining {cluster.address} needs its token, in RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.")
    try:
        import ray
        from ray import serve
    except ImportError as error:
        raise ModelError("A cluster needs Ray; install ovserve with the extra `cluster`.") from error

    try:
        where = {"address": cluster.address} if cluster.address else _local(cluster)
        ray.init(**where, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        failed = f"joined at {cluster.address}" if cluster.address else "started"
        raise ModelError(f"Ray can't be {failed}: {reason_for(error)}.") from error
    try:
        # Otherwise a frozen replica would be given as long to drain as a healthy one.
        variables = {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
        controller = {"runtime_env": {"env_vars": variables}}
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"}, controller_options=controller)
        yield
    finally:
        ray.shutdown()


def _local(cluster: Cluster) -> dict[str, object]:
    """The one node has whatever the roles ask for."""
    resources = Counter[str]()
    for role in cluster.roles.values():
        resources.update({name: amount * role.most_replicas for name, amount in role.resources.items()})
    cpus = sum((role.cpus or 1) * role.most_replicas for role in cluster.roles.values())
    return {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": math.ceil(cpus),
        "resources": {name: math.ceil(amount) for name, amount in resources.items()},
        "object_store_memory": int(available_memory() * _OBJECT_STORE_SHARE),
    }
