import asyncio
import json
import socket
import sys

import openai
import psutil
import pytest

from ovserve.catalog.entries import CatalogEntry
from ovserve.errors import EngineError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.protocols.access import Access
from ovserve.protocols.server import Listener, serving
from ovserve.worker import client as worker_client
from tests.support.classic import factor, write_scaler
from tests.support.hangs import with_endless_images
from tests.support.images import image_part
from tests.support.models import user
from tests.support.server import eventually, has_ended, served

# A worker whose engine does this in place of its fifth step.
FAULTY = """
import itertools, runpy, time
from ovserve.engine.engine import Engine
steps, step = itertools.count(), Engine._step
Engine._step = lambda self: {} if next(steps) == 5 else step(self)
runpy.run_module("ovserve.worker", run_name="__main__")
"""


def add(server):
    reply = server.chat.completions.create(model="toy", messages=user("What is 2 + 2?"), temperature=0)
    return reply.choices[0].message.content


def test_a_killed_or_frozen_worker_harms_only_its_own_requests(repository, toy, tmp_path):
    with served("toy", write_scaler(tmp_path / "other", 2), "--repo", repository.root, "--hang-timeout", 3) as server:

        def llm_worker():
            return next(w for w in server.workers() if any("libllvmlite" in m.path for m in w.memory_maps()))

        for harm, exit_reason in (
            (psutil.Process.kill, "signal 9; it starts again in 0 s"),
            (psutil.Process.suspend, "hung for 3 s; it starts again in 1 s"),
        ):
            stream = server.endless("toy")
            harm(llm_worker())
            with pytest.raises(openai.APIError, match="worker ended"):
                list(stream)
            assert [server.fetch(path)[0] for path in ("/health", "/v2/models/toy/ready", "/v2/health/live")] == [
                503,
                503,
                200,
            ]
            assert factor(server, "other") == 2
            eventually(lambda: server.fetch("/v2/health/ready")[0] == 200)
            assert exit_reason in server.log
            assert add(server) == "The sum is 4."

        llm_worker().kill()
        eventually(lambda: "it starts again in 2 s" in server.log)
        status, _, headers = server.fetch("/v1/completions", {"model": "toy", "prompt": "Hi"})
        assert (status, headers["Retry-After"] in ("1", "2")) == (503, True)
        assert server.metric("worker_restarts_total", model="toy") == 3

        (worker := server.workers()[0]).suspend()
        server.process.kill()
        eventually(lambda: has_ended(worker), 30)


@pytest.mark.slow
def test_an_image_that_never_ends_gets_a_new_worker(qwen_toys, tmp_path):
    with served("dense", "--repo", qwen_toys.root, "--hang-timeout", 3, env=with_endless_images(tmp_path)) as server:
        with pytest.raises(openai.InternalServerError, match="worker ended"):
            server.chat.completions.create(model="dense", messages=user([image_part()]))
        eventually(lambda: "hung for 3 s" in server.log and server.fetch("/health")[0] == 200)


@pytest.mark.parametrize("fault", ["1 / 0", "time.sleep(600)"])
def test_a_step_that_fails_or_never_ends_gets_a_new_worker(toy, monkeypatch, fault):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-P", "-c", FAULTY.format(fault)])

    async def run():
        host = ModelHost(lambda: [CatalogEntry("toy", toy.folder.parent, preload=True)], Limits(hang_seconds=3))

        async def complete(tokens):
            options = {"max_tokens": tokens, "ignore_eos": True}
            async with host.generate("toy", lambda model: model.complete(["Hi"], options)) as run:
                return (await run.completion()).usage.completion_tokens

        async with serving(host, Access(), None, None):
            with pytest.raises(EngineError):
                await complete(10)
            async with asyncio.timeout(30):
                while host.ready:
                    await asyncio.sleep(0.01)
            assert (await complete(2), host.ready, host.models["toy"].restarts) == (2, True, 1)

    asyncio.run(run())


def test_sigterm_drains(repository, toy):
    with served("toy", "--repo", repository.root) as server:
        stream = server.endless("toy")
        (worker,) = server.workers()
        for process in (server.process, worker):  # as a service manager does
            process.terminate()
        eventually(lambda: server.fetch("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            add(server)
        assert len([next(stream) for _ in range(500)]) == 500
        assert server.process.poll() is None
        stream.close()
        assert (server.process.wait(20), has_ended(worker)) == (0, True)


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(repository, toy):
    with served("toy", "--repo", repository.root, "--max-sequences", 1, "--max-queue", 1) as server:
        with server.endless("toy"), server.endless("toy"):  # they take turns
            eventually(lambda: (server.metric("requests_waiting"), server.metric("requests_running")) == (1, 1))
            status, body, headers = server.fetch("/v1/completions", {"prompt": "Hi"})
            assert (status, body["error"]["type"], headers["Retry-After"]) == (429, "rate_limit_error", "1")
        eventually(lambda: server.metric("requests_total", outcome="cancelled") == 2)
        assert add(server) == "The sum is 4."
        assert len(server.completions.create(model="toy", prompt="Hi", n=5, max_tokens=2).choices) == 5
        outcomes = [server.metric("requests_total", outcome=name) for name in ("ok", "rejected", "cancelled")]
        assert outcomes == [2, 1, 2]
        assert server.metric("time_to_first_token_seconds_count") == 4
        assert server.metric("generated_tokens_total") > 10 < server.metric("prompt_tokens_total")
        assert 50 << 20 < server.metric("worker_memory_bytes") < server.metric("granted_memory_bytes")


def test_a_client_that_stops_reading_is_dropped(toy):
    async def run():
        host = ModelHost(lambda: [CatalogEntry("toy", toy.folder.parent, preload=True)], Limits(reader_seconds=1))
        async with serving(host, Access(), Listener(("127.0.0.1",), 0), None) as (url,):
            body = json.dumps(
                {"prompt": "Hi", "max_tokens": 10**5, "ignore_eos": True, "stream": True, "logprobs": 20, "n": 4}
            )
            with socket.create_connection(("127.0.0.1", int(url.split(":")[2][:-3]))) as stalled:
                head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
                stalled.sendall((head + body).encode())
                async with asyncio.timeout(120):
                    while b'outcome="cancelled"' not in host.metrics.text():
                        async with host.generate(
                            "toy", lambda model: model.complete(["Hi"], {"max_tokens": 3})
                        ) as other:
                            assert (await other.completion()).tokens
                    while host.models["toy"].instances[0].worker.status.running:
                        await asyncio.sleep(0.05)
                assert host.models["toy"].sequences == 0

    asyncio.run(run())
