"""A real server process on free loopback ports."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hub import command
from tests.support.models import user

# httpx's pool may close an idle connection that it has just given to another thread.
NO_REUSE = {"Connection": "close"}


def served(*arguments, **options):
    return started("serve", *arguments, "--rest-port", 0, "--grpc-port", 0, **options)


@contextmanager
def started(*arguments, key="-", python=sys.executable, **options):
    with subprocess.Popen(command(*arguments, python=python), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (url := re.search(r"Serving .* at (https?://\S+)", log)):
                log += (latest := process.stderr.readline())
                assert latest, log
            strict = {"max_retries": 0, "default_headers": NO_REUSE, "_strict_response_validation": True}
            with Server(base_url=url[1], api_key=key, **strict) as server:
                server.follow(process, log)
                yield server
        finally:
            process.terminate()


class Server(openai.OpenAI):
    """An OpenAI client that checks every reply against the SDK's types, and knows the server's process and log."""

    def follow(self, process, log):
        self.process, self.log = process, log
        self.address = f"{self.base_url.host}:{self.base_url.port}"
        self.grpc = next(iter(re.findall(r"and gRPC (\S+)", log)), None)

        def read():
            with suppress(ValueError):  # the pipe has been closed
                for line in process.stderr:
                    self.log += line

        threading.Thread(target=read, daemon=True).start()

    def fetch(self, path, body=None, method=None, **headers):
        """The status, the body, and the headers."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(f"http://{self.address}{path}", data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=200)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(text) if is_json and text else text, response.headers

    def endless(self, model, max_tokens=10**5, **options):
        """A stream that has begun. With logprobs, even a token that has no text is a chunk."""
        options |= {"max_tokens": max_tokens, "stream": True, "logprobs": True, "extra_body": {"ignore_eos": True}}
        next(stream := self.chat.completions.create(model=model, messages=user("Hi"), **options))
        return stream

    def states(self):
        return {f"{m['name']}@{m['version']}": m["state"] for m in self.fetch("/v2/repository/index", {})[1]}

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for s in family.samples]
        return sum(s.value for s in samples if s.name == f"ovserve_{name}" and labels.items() <= s.labels.items())

    def workers(self):
        """Oldest first."""
        return sorted(psutil.Process(self.process.pid).children(), key=psutil.Process.create_time)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
