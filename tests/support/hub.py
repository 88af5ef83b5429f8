"""A Hugging Face hub on loopback, and a way to run the command line against it."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"


def command(*arguments, python=sys.executable):
    return [python, "-m", "ovserve", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


@dataclass(frozen=True)
class Request:
    kind: str  # resolve, api or storage
    method: str
    file: str
    span: range | None
    headers: dict


class _Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 64

    def __init__(self, hub, host):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.url = hub, f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class Hub:
    """Serves `folders` by id. `org/gated` is gated, and any other id doesn't exist.

    As on the real one, weights are on another host, at signed addresses that expire and that serve only the range
    which they were resolved with, if there was one. Resolves are limited in each window of five minutes.
    """

    def __init__(self, home):
        self.folders = {}  # an id's main branch, which is at COMMIT
        self.commits, self.branches = {}, {"main": COMMIT}  # folders of other commits, and commits by branch
        self.requests, self.refusals, self.weight_bytes_sent = [], 0, 0
        self.clock, self.lifetime, self.limit = time, 3600, 3000
        self.lists_files = self.redirects_head = True  # some mirrors don't
        # Given a request, it may return a status or (status, headers), "drop", "cut", "shift" or "whole".
        self.fault = lambda request: None
        self.lock, self.signatures, self._window = threading.Lock(), [], (-math.inf, 0)
        self.front, self.storage = _Server(self, "127.0.0.1"), _Server(self, "localhost")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": self.front.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
        }

    def asked(self, kind, suffix=""):
        return [request for request in self.requests if request.kind == kind and request.file.endswith(suffix)]

    def seconds_to_wait(self):
        """Counts a resolve."""
        with self.lock:
            now, (end, count) = self.clock.monotonic(), self._window
            end, count = self._window = (end, count + 1) if now < end else (now + 300, 1)
        return int(end - now) if count > self.limit else None

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.hub = hub = self.server.hub
        path, query = urlsplit(self.path)[2:4]
        if api := re.fullmatch(r"/api/models/(.+?)/(revision|tree)/([^/]+)", path):
            (name, _, revision), file = api.groups(), ""
        else:
            name, _, rest = path.strip("/").partition("/resolve/")
            revision, _, file = rest.partition("/")
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        kind = "api" if api else "storage" if self.server is hub.storage else "resolve"
        span, file = asked and range(int(asked[1]), int(asked[2]) + 1), unquote(file)
        hub.requests.append(request := Request(kind, self.command, file, span, self.headers))
        self.fault = hub.fault(request)
        if self.fault == "drop":
            return None
        if isinstance(self.fault, int | tuple):
            return self._reply(*self.fault if isinstance(self.fault, tuple) else (self.fault, {}))
        if kind == "resolve" and (seconds := hub.seconds_to_wait()) is not None:
            return self._refuse(429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})
        if name not in hub.folders:
            return self._reply(401, {"X-Error-Code": "GatedRepo" if name == "org/gated" else "RepoNotFound"})
        commit = hub.branches.get(unquote(revision), revision)
        if not (folder := ({COMMIT: hub.folders[name]} | hub.commits).get(commit)):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if api:
            return self._list(name, commit, folder, tree=api[2] == "tree")
        if kind == "resolve":
            return self._resolve(request, f"/{name}/resolve/{commit}/{file}", commit, folder / file)
        bound, expiry = hub.signatures[int(query)]
        if hub.clock.monotonic() > expiry or bound not in (None, span):
            return self._refuse(403, {})
        return self._send(folder / file, span, {})

    def _list(self, name, commit, folder, *, tree):
        if not self.hub.lists_files:
            return self._reply(404, {})
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        entries = [{"type": "file", "path": f, "size": p.stat().st_size, "oid": _tag(p)} for f, p in files.items()]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        self._reply(200, {}, len(body := json.dumps(entries if tree else info).encode()))
        return self.wfile.write(body)

    def _resolve(self, request, address, commit, path):
        hub, headers = self.hub, {"X-Repo-Commit": commit}
        if not path.is_file():
            return self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        if path.suffix not in (".safetensors", ".bin") or (request.method == "HEAD" and not hub.redirects_head):
            return self._send(path, request.span, headers | {"ETag": f'"{_tag(path)}"'})
        with hub.lock:
            hub.signatures.append((request.span, hub.clock.monotonic() + hub.lifetime))
            headers["Location"] = f"{hub.storage.url}{address}?{len(hub.signatures) - 1}"
        return self._reply(302, headers | {"X-Linked-Size": path.stat().st_size, "X-Linked-ETag": f'"{_tag(path)}"'})

    def _send(self, path, span, headers):
        size, status = path.stat().st_size, 200
        if span and self.fault != "whole":
            start = span.start - 2 * (self.fault == "shift")
            span, status = range(start, min(start + len(span), size)), 206
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        else:
            span = range(size)
        self._reply(status, headers, len(span))
        if self.command == "GET":
            with path.open("rb") as file, suppress(ConnectionError):
                sent = self.connection.sendfile(file, span.start, len(span) // (1 + (self.fault == "cut")) or None)
                with self.hub.lock:
                    self.hub.weight_bytes_sent += sent * (self.server is self.hub.storage)

    def _refuse(self, status, headers):
        self.hub.refusals += 1
        self._reply(status, headers)

    def _reply(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        with suppress(ConnectionError):
            self.end_headers()

    def log_message(self, *_):
        pass


def _tag(path):
    return hashlib.sha1(repr((path, path.stat().st_mtime_ns)).encode()).hexdigest()
