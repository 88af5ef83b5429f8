"""Soaks a server on loopback: mixed requests over REST and gRPC, some cancelled, with version swaps and worker kills.

Last, each hostile client takes a turn beside the others, under a memory limit of 1 GiB and 1,024 descriptors.
Every answer is checked against the toy model's known one. It exits with 1 if anything is wrong or has leaked.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import grpc
import psutil
from hostile import CLIENTS, Target
from measure_bounds import convert_toy, few_descriptors, resident
from prometheus_client.parser import text_string_to_metric_families

from ovserve.common.tensors import Tensor
from ovserve.protocols.kserve import schema
from ovserve.system.resources import claim_descriptors
from peers import OVSERVE, free_port

DATA = Path(__file__).parent.parent / "tests/data"
MODEL, HANG_SECONDS = "toy", 120
MEMORY_LIMIT, BESIEGED_CLIENTS = 1 << 30, 8
# Faults come between these shares of the requests. The last worker then lives long enough to show a leak.
FIRST_FAULT, LAST_FAULT, LAST_WARM = 0.1, 0.5, 0.65
Json = dict[str, Any]


class LostError(Exception):
    """The server said that the request failed."""


class Client:
    """Each way of asking gives the answer's text."""

    def __init__(self, session: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self._session, self._channel = session, channel
        self.ways = [self.openai, self.openai_stream, self.ollama, self.kserve, self.grpc_unary, self.grpc_stream]

    async def openai(self, chat: Json) -> str:
        (reply,) = await self._post("/v1/chat/completions", chat)
        return str(reply["choices"][0]["message"]["content"])

    async def openai_stream(self, chat: Json) -> str:
        chunks = await self._post("/v1/chat/completions", chat | {"stream": True})
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    async def ollama(self, chat: Json) -> str:
        fields = {"think": chat["chat_template_kwargs"]["enable_thinking"], "options": {"temperature": 0}}
        return "".join(chunk["message"]["content"] for chunk in await self._post("/api/chat", chat | fields))

    async def kserve(self, chat: Json) -> str:
        return "".join(part["text_output"] for part in await self._post(f"/v2/models/{MODEL}/generate_stream", chat))

    async def grpc_unary(self, chat: Json) -> str:
        reply = await self._channel.unary_unary(f"/{schema.SERVICE}/ModelInfer")(_inference(chat))
        return _text(schema.message_type("ModelInferResponse").FromString(reply))

    async def grpc_stream(self, chat: Json) -> str:
        call = self._channel.stream_stream(f"/{schema.SERVICE}/{schema.STREAM}")
        replies = call(iter([_inference(chat | {"stream": True})]))
        parts = [schema.message_type(f"{schema.STREAM}Response").FromString(reply) async for reply in replies]
        if parts[-1].error_message:
            raise LostError(parts[-1].error_message)
        return "".join(_text(part.infer_response) for part in parts)

    async def _post(self, path: str, body: Json) -> list[Json]:
        async with self._session.post(path, json=body) as response:
            lines = [line.removeprefix(b"data: ") for line in (await response.read()).splitlines()]
        objects = [json.loads(line) for line in lines if line.startswith(b"{")]
        if "error" in objects[-1]:
            raise LostError(objects[-1]["error"])
        return objects


def _inference(chat: Json) -> bytes:
    inputs = [{"name": "sampling_parameters", "datatype": "BYTES", "shape": [1]}]
    raw = [Tensor.of_texts([json.dumps(chat)]).data]
    request = schema.message_type("ModelInferRequest")(model_name=MODEL, inputs=inputs, raw_input_contents=raw)
    return bytes(request.SerializeToString())


def _text(response: Any) -> str:
    return Tensor("BYTES", (1,), response.raw_output_contents[0]).texts()[0]


@dataclass
class Soak:
    options: argparse.Namespace
    server: psutil.Process
    url: str
    home: Path
    begun: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)
    leaks: float = 0

    async def run(self, grpc_port: int) -> None:
        await self.until(lambda: self.metric("model_ready") == 1)
        pipe, other_end = multiprocessing.Pipe()
        multiprocessing.Process(target=watch_health, args=(self.url, other_end)).start()
        other_end.close()
        try:
            await self.load(grpc_port, FIRST_FAULT)
            server, descriptors = self.server.memory_info().rss, await self.idle_descriptors()
            await asyncio.gather(self.load(grpc_port, LAST_FAULT), self.disturb())
            await self.load(grpc_port, LAST_WARM)
            (worker,) = self.server.children()
            held, worker_descriptors = worker.memory_info().rss, worker.num_fds()
            await self.load(grpc_port, 1)
            growth = (self.server.memory_info().rss - server + worker.memory_info().rss - held) / 1e6
        finally:
            pipe.send(None)
        peak = await self.besiege(grpc_port)
        leaked = await self.idle_descriptors(descriptors) - descriptors + worker.num_fds() - worker_descriptors
        for name, value, limit in (
            ("MB of growth", growth, self.options.growth_mb),
            ("ms for the slowest health check", pipe.recv() * 1000, self.options.health_ms),
            ("MiB at the peak, beside hostile clients", peak / 2**20, MEMORY_LIMIT >> 20),
            ("bytes still set aside for requests", self.metric("request_memory_bytes"), 1 << 20),
            ("leaked blocks and rows", self.leaks, 0),
            ("leaked descriptors", leaked, 0),
            ("leaked processes", len(self.server.children(recursive=True)) - 1, 0),
        ):
            print(f"{value:.0f} {name}")
            self.faults += [f"{name}: {value:.0f}, over {limit}"] * (value > limit)

    async def besiege(self, grpc_port: int) -> int:
        """Gives the most memory that the server and its worker held."""
        target, peak = Target(urlsplit(self.url).port or 0, grpc_port, MODEL, self.options.hostile_seconds), 0
        self.kills.clear()
        # A process of their own keeps their work from delaying the other clients.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for client, allowed in CLIENTS.items() if target.seconds else ():
                siege = pool.submit(_run, client, target)
                others = asyncio.create_task(self.load(grpc_port, 1, until=siege.done))
                while not others.done():
                    peak = max(peak, resident(self.server))
                    await asyncio.sleep(0.02)
                await others
                self.faults += [f"{client.__name__} ended with {other}" for other in siege.result().keys() - allowed]
        return peak

    async def load(self, grpc_port: int, share: float, until: Callable[[], bool] | None = None) -> None:
        cases = json.loads((DATA / "toy_cases.json").read_text(encoding="utf-8"))
        cases = [c for c in cases if not c["id"].startswith(("tool", "image", "video")) and len(c["output_ids"]) < 100]
        weights = [min(1, 200 / len(case["prompt_ids"])) for case in cases]

        async def keep_asking(client: Client) -> None:
            while not until() if until else self.begun < self.options.requests * share:
                self.begun += 1
                self.outcomes[await self.ask(client, *random.choices(cases, weights))] += 1

        async with (
            aiohttp.ClientSession(self.url) as session,
            grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
        ):
            await channel.channel_ready()
            count = min(self.options.clients, BESIEGED_CLIENTS) if until else self.options.clients
            await asyncio.gather(*(keep_asking(Client(session, channel)) for _ in range(count)))

    async def ask(self, client: Client, case: Json) -> str:
        way, cancels, sent = random.choice(client.ways), random.random() < 0.1, time.monotonic()
        # The salts keep the prefix cache full and turning over.
        chat = case["request"] | {"temperature": 0, "cache_salt": str(random.randrange(8))}
        try:
            # A request that is to be cancelled doesn't end by itself.
            asking = way(chat | {"ignore_eos": True, "max_tokens": 500} if cancels else chat)
            text = await asyncio.wait_for(asking, random.random() / 2 if cancels else HANG_SECONDS)
        except TimeoutError:
            self.faults += [f"{way.__name__} hung on {case['id']}"] * (not cancels)
            return "cancelled"
        except (LostError, grpc.aio.AioRpcError) as error:
            if not any(sent - 1 < kill for kill in self.kills) and "restarting" not in str(error):
                self.faults.append(f"{way.__name__} failed with no worker killed: {error}")
            await asyncio.sleep(1)
            return "lost with a worker"
        if not cancels and text != case["message"]["content"]:
            self.faults.append(f"{way.__name__} answered {text!r} to {case['id']}")
        return "right" if text == case["message"]["content"] else "other"

    async def disturb(self) -> None:
        """Swaps and kills take turns."""
        count = self.options.swaps + self.options.kills
        events = sorted([(n / self.options.swaps, False) for n in range(self.options.swaps)])
        events = sorted(events + [((n + 0.5) / self.options.kills, True) for n in range(self.options.kills)])
        for index, (_, kills) in enumerate(events):
            due = self.options.requests * (FIRST_FAULT + (LAST_FAULT - FIRST_FAULT) * index / count)
            await self.until(lambda: self.begun >= due)  # noqa: B023
            (worker,), (old,) = self.server.children(), self.home.iterdir()
            if kills:
                self.kills.append(time.monotonic())
                worker.kill()
            else:
                shutil.copytree(old, self.home / "new.tmp").rename(self.home / str(int(old.name) + 1))
            await self.until(lambda: not worker.is_running() and self.metric("model_ready") == 1)  # noqa: B023
            if not kills:
                shutil.rmtree(old)

    async def idle_descriptors(self, expected: int | None = None) -> int:
        """The least of several counts, as connections take a moment to close, and a health check holds one."""
        counts = list[int]()
        await self.until(lambda: not self.metric("requests_waiting") and not self.metric("cache_usage_ratio"))
        while len(counts) < 20 or (expected and min(counts) > expected and len(counts) < 500):
            await asyncio.sleep(0.03)
            counts.append(self.server.num_fds() - self.grpc_connections())
        self.leaks = max(self.leaks, abs(self.metric("cache_leaks")))
        return min(counts)

    def grpc_connections(self) -> int:
        """A closed channel may keep its end open until its calls are collected, and that is not the server's leak."""
        established = (c for c in self.server.net_connections() if c.status == psutil.CONN_ESTABLISHED)
        return sum(not self.url.endswith(f":{connection.laddr.port}") for connection in established)

    async def until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(HANG_SECONDS):
            while not await asyncio.to_thread(condition):
                await asyncio.sleep(0.1)

    def metric(self, name: str) -> float:
        with suppress(urllib.error.URLError), urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
            return sum(
                sample.value for family in families if family.name == f"ovserve_{name}" for sample in family.samples
            )
        return -1


def _run(client: Callable[[Target], Any], target: Target) -> Any:
    return asyncio.run(client(target))


def watch_health(url: str, pipe: Connection) -> None:
    """In a process of its own, so that the clients' work is not in its times. It sends the slowest when asked."""
    slowest = 0.0
    while not pipe.poll(0.05):
        sent = time.perf_counter()
        with suppress(urllib.error.HTTPError), urllib.request.urlopen(f"{url}/health", timeout=HANG_SECONDS):
            pass  # 503 is an answer too
        slowest = max(slowest, time.perf_counter() - sent)
    pipe.send(slowest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--converted", type=Path, help="the toy's stored version (default: convert it, with a template that can loop)"
    )
    defaults = {"requests": 10_000, "clients": 64, "swaps": 6, "kills": 3, "growth-mb": 50, "health-ms": 100}
    for name, default in (defaults | {"hostile-seconds": 10}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    options, rest_port, grpc_port = parser.parse_args(), free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        if options.converted:
            shutil.copytree(options.converted, Path(folder, MODEL, "1"))
        else:
            convert_toy(Path(folder))
        flags = f"--rest-port {rest_port} --grpc-port {grpc_port} --cache-limit 64MiB --context-length 4096"
        command = [*OVSERVE, "serve", MODEL, "--repo", folder, "--memory-limit", str(MEMORY_LIMIT), *flags.split()]
        server, begun = psutil.Popen(command, preexec_fn=few_descriptors), time.monotonic()
        claim_descriptors()
        soak = Soak(options, server, f"http://127.0.0.1:{rest_port}", Path(folder, MODEL))
        try:
            asyncio.run(soak.run(grpc_port))
        finally:
            server.terminate()
            server.wait()
    print(f"{dict(soak.outcomes)} in {time.monotonic() - begun:.0f} s", *soak.faults[:20], sep="\n")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
