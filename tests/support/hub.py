"""A Hugging Face hub on loopback, and a way to run the command line against it."""

import hashlib
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"


def command(*arguments, python=sys.executable):
    return [python, "-m", "ovserve", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


class Hub(ThreadingHTTPServer):
    """Serves `folders` by id. `org/gated` is gated, and any other id doesn't exist."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folders = {}
        self.requests = []  # (method, file, headers)
        self.weight_bytes_sent = 0
        self.redirect = None  # another Hub, which then sends the weights
        self.stall_after = None  # bytes of weights
        self.stalled, self.released = threading.Event(), threading.Event()
        self.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        name, _, rest = self.path.strip("/").partition("/resolve/")
        file = rest.partition("/")[2]
        hub.requests.append((self.command, file, self.headers))
        if name not in hub.folders:
            return self._reply(401, {"X-Error-Code": "GatedRepo" if name == "org/gated" else "RepoNotFound"})
        if not (hub.folders[name] / file).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        if hub.redirect and self.command == "GET" and file.endswith(".safetensors"):
            return self._reply(302, {"Location": hub.redirect.environment["HF_ENDPOINT"] + self.path})
        data = (hub.folders[name] / file).read_bytes()
        headers, status = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}, 200
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content-Range"], status, data = f"bytes {first}-{last}/{len(data)}", 206, data[first : last + 1]
        self._reply(status, headers, len(data))
        if self.command == "GET":
            self._send(data, weights=file.endswith(".safetensors"))
        return None

    def _send(self, data, *, weights):
        hub = self.server
        if weights and hub.stall_after is not None and hub.weight_bytes_sent + len(data) > hub.stall_after:
            self.wfile.write(data[: max(0, hub.stall_after - hub.weight_bytes_sent)])
            hub.weight_bytes_sent = hub.stall_after
            hub.stalled.set()
            hub.released.wait(120)
            return
        hub.weight_bytes_sent += len(data) * weights
        self.wfile.write(data)

    def _reply(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
