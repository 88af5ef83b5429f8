"""Runs ovserve and its peers side by side, for the comparisons."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

Command = list[str | Path]
OVSERVE: Command = [sys.executable, "-m", "ovserve"]
START_SECONDS = 600
# The peers stay off the network, and NNCF_CI turns NNCF's telemetry off, as CI does OpenVINO's.
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "NNCF_CI": "1", "CI": "true"}


class Server:
    """Stopped while another is timed, so that its idle threads can't take a core."""

    def __init__(self, command: Command, log: Path) -> None:
        port = free_port()
        with log.open("w") as output:
            self.process = psutil.Popen([*map(str, command), str(port)], stdout=output, stderr=output, env=ENVIRONMENT)
        self.url, self._log = f"http://127.0.0.1:{port}", log

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return self.process.suspend()
            time.sleep(0.1)
        sys.exit(f"A server didn't start:\n{self._log.read_text()[-2000:]}")

    @contextmanager
    def running(self) -> Iterator[None]:
        self.process.resume()
        try:
            yield
        finally:
            self.process.suspend()

    def peak_memory(self) -> float:
        """The most that was ever resident in each of its processes, mapped files included, in MiB."""
        statuses = [Path(f"/proc/{process.pid}/status").read_text().split() for process in self._processes()]
        return sum(int(status[status.index("VmHWM:") + 1]) for status in statuses) / 1024

    def _processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def timed(command: Command) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - started


@contextmanager
def started(commands: dict[str, Command], work: Path) -> Iterator[dict[str, Server]]:
    """Each command lacks only its port."""
    with ExitStack() as cleanup:
        servers = {}
        for name, command in commands.items():
            servers[name] = server = Server(command, work / "server.log")
            cleanup.callback(server.process.kill)
            server.wait_until_ready()
        yield servers
