"""Ray nodes on loopback, and `ovserve cluster` on them."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import psutil

from tests.support.server import free_port, started

# `ray start` refuses to add a node that listens on loopback alone.
NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
node = Node(RayParams(**options), head="gcs_address" not in options)
print("started", flush=True)
signal.pause()
"""


class Nodes:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, free_port(), []
        self.address = f"127.0.0.1:{self.port}"
        self.environment = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_period_ms": "500",  # or a lost node takes 15 s to be noticed
        }

    def add(self, cpus):
        options = {"num_cpus": cpus, "object_store_memory": 200 << 20, "temp_dir": self.folder}
        head = {"gcs_server_port": self.port, "include_dashboard": False}
        options |= {"gcs_address": self.address} if self.processes else head
        line = [
            sys.executable,
            "-c",
            NODE,
            json.dumps(options | {"dashboard_agent_listen_port": 0, "no_monitor": True}),
        ]
        self.processes.append(node := psutil.Popen(line, env=self.environment, stdout=subprocess.PIPE, text=True))
        assert "started\n" in node.stdout
        return node


@contextmanager
def ray_nodes():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a socket's path must be short
        nodes = Nodes(folder)
        try:
            yield nodes
        finally:
            for node in nodes.processes:
                kill(node)


def kill(node):
    with suppress(psutil.NoSuchProcess):
        for process in (node, *node.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.stdout.close()
    node.wait()


def replicas(node, role):
    """Their processes."""
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (f":{role}" in " ".join(process.cmdline()))
    return found


def write_cluster(path, **fields):
    lines = [f"{name} = {json.dumps(value)}" for name, value in fields.items() if not isinstance(value, dict)]
    for role, table in fields.items():
        if isinstance(table, dict):
            lines += [f"[{role}]", *(f"{name} = {json.dumps(value)}" for name, value in table.items())]
    path.write_text("\n".join(lines))
    return path


def cluster(file, repo, nodes=None, *flags, **fields):
    write_cluster(file, **fields, **({"address": nodes.address} if nodes else {}))
    ports = "--rest-port", 0, "--grpc-port", 0
    return started("cluster", file, "--repo", repo, *ports, *flags, env=nodes and nodes.environment)
