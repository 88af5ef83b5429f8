"""On real Ray processes."""

import http.client
import ipaddress
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc as triton

import ovserve
from tests.support import sdks
from tests.support.cluster import cluster, kill, ray_nodes, replicas, write_cluster
from tests.support.hub import command, run_cli
from tests.support.models import ALL_CASES, ALL_MOE_CASES, random_tokens, top_logprobs
from tests.support.server import eventually, has_ended

CASES = {
    model: [case | {"model": model} for case in cases if not case["id"].startswith("video")]
    for model, cases in (("dense", ALL_CASES), ("moe", ALL_MOE_CASES))
}
SMALL = {"cpus": 1, "threads": 1, "memory_limit": "1GiB"}
EXACT, TWO = SMALL | {"exact": True}, SMALL | {"replicas": 2}
# One side of each hand-off keeps its keys and values in float32, and the other in float16.
ROLES = {
    "aggregated": {"combined": TWO},
    "routed": {"combined": TWO},
    "P/D": {"prefill": EXACT, "decode": SMALL},
    "E/PD": {"encode": SMALL, "combined": SMALL},
    "E/P/D": {"encode": SMALL, "prefill": SMALL, "decode": EXACT},
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with ray_nodes() as nodes:
        nodes.add(cpus=4)
        yield nodes


def chat_logprobs(server, case):
    request = case["request"] | {"messages": sdks.with_images(case["request"]["messages"])}
    body = request | {"model": case["model"], "temperature": 0, "max_tokens": 2, "logprobs": True, "top_logprobs": 3}
    tokens = server.fetch("/v1/chat/completions", body)[1]["choices"][0]["logprobs"]["content"]
    return request, [[other["logprob"] for other in token["top_logprobs"]] for token in tokens]


def check_answers(server, model, repo):
    cases = CASES[model]
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: sdks.ask_chat(server, case, True), cases)) == list(map(sdks.expected, cases))
    with ovserve.LLM(model, repo) as alone:
        for case in (case for case in cases if case["id"].endswith("-0")):
            request, found = chat_logprobs(server, case)
            expected = top_logprobs(alone.chat(**request, temperature=0, max_tokens=2, logprobs=3))
            np.testing.assert_allclose(found, expected, rtol=0.05, atol=0.01, err_msg=case["id"])


def survives(stream, stop):
    with stream, suppress(openai.APIError):
        return any(stop.is_set() for _ in stream)
    return False


def tokens_by_role(server, role):
    return server.metric("replica_computed_tokens", role=role)


@slow
# Only a hand-off treats the two toys differently. The dense one has every role apart in the next test.
@pytest.mark.parametrize(
    ("topology", "model"),
    [("aggregated", "dense"), ("routed", "moe"), ("P/D", "dense"), ("E/PD", "dense"), ("E/P/D", "moe")],
)
def test_the_toys_answer_as_one_engine_does(tmp_path, nodes, qwen_toys, topology, model):
    fields = {"model": model, "topology": topology, "local_prompt_tokens": 0} | ROLES[topology]
    with cluster(tmp_path / "c.toml", qwen_toys.root, nodes, **fields) as server:
        check_answers(server, model, qwen_toys.root)
        eventually(lambda: all(tokens_by_role(server, role) > 50 for role in ROLES[topology]))


def test_a_local_cluster_with_every_role_apart(tmp_path, qwen_toys):
    fields = {"model": "dense", "topology": "E/P/D", "local_prompt_tokens": 0} | ROLES["E/P/D"]
    with cluster(tmp_path / "c.toml", qwen_toys.root, **fields) as server:
        processes = (own := psutil.Process(server.process.pid)).children(recursive=True)
        listening = [c.laddr.ip for p in (own, *processes) for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listening) > 5
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
        (decoder,), (encoder,) = replicas(own, "decode"), replicas(own, "encode")
        assert {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}.items() <= next(
            p.environ() for p in processes if p.name() == "gcs_server"
        ).items()

        server.completions.create(model="dense", prompt=random_tokens(300), max_tokens=1)
        # Each engine was warmed up with one token.
        eventually(lambda: (tokens_by_role(server, "prefill"), tokens_by_role(server, "decode")) == (1 + 299, 1 + 1))
        check_answers(server, "dense", qwen_toys.root)
        assert [
            {m.path.rpartition("/")[2] for m in p.memory_maps()} & {"vision.bin", "head.bin"}
            for p in (encoder, decoder)
        ] == [
            {"vision.bin"},
            {"head.bin"},
        ]
        with closing(triton.InferenceServerClient(server.grpc)) as client:
            assert client.is_model_ready("dense")

        # A client that leaves frees the worker that reads its prompt, and the one that waits for that.
        before, leaving = tokens_by_role(server, "prefill"), http.client.HTTPConnection(server.address)
        leaving.request("POST", "/v1/completions", json.dumps({"prompt": random_tokens(100_000), "max_tokens": 1}))
        eventually(lambda: all(server.metric("replica_requests", role=role) for role in ("prefill", "decode")))
        leaving.close()
        eventually(lambda: not server.metric("replica_requests"))
        assert tokens_by_role(server, "prefill") - before < 90_000
    assert not psutil.wait_procs(processes, 30)[1]


def computed_prompt_tokens(server):
    """Fifteen chats of seven turns, each with a system prompt of its own."""
    chats, computed = [[{"role": "system", "content": f"The code is {n}. " * 60}] for n in range(1000, 1015)], []

    def turn(chat):
        chat.append({"role": "user", "content": "What is the code?"})
        reply = server.chat.completions.create(model="dense", messages=chat, max_tokens=8, temperature=0)
        chat.append({"role": "assistant", "content": "I won't say."})
        computed.append(reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(7):
            list(pool.map(turn, chats))
    return sum(computed)


@slow
def test_routing_computes_half_the_prompt_tokens_of_taking_turns(tmp_path, nodes, qwen_toys):
    computed, four = {}, SMALL | {"replicas": 4}
    for topology in ("aggregated", "routed"):
        with cluster(
            tmp_path / "c.toml", qwen_toys.root, nodes, model="dense", topology=topology, combined=four
        ) as server:
            computed[topology] = computed_prompt_tokens(server)
    print(computed)
    assert computed["routed"] * 2 <= computed["aggregated"]


@slow
def test_what_cant_start_says_why(tmp_path, nodes, qwen_toys):
    fields = {"model": "dense", "topology": "routed", "address": nodes.address, "combined": SMALL | {"device": "gpu.7"}}
    line = (
        "cluster",
        write_cluster(tmp_path / "c.toml", **fields),
        "--repo",
        qwen_toys.root,
        "--rest-port",
        0,
        "--no-grpc",
    )
    done = run_cli(*line, env=nodes.environment)
    assert done.returncode == 1 and "dense@1 can't be loaded: There is no device 'GPU.7'" in done.stderr, done.stderr
    done = run_cli(*line, env=nodes.environment | {"RAY_AUTH_TOKEN": "wrong"})
    assert done.stderr.splitlines()[-1].startswith("ovserve: Ray can't be joined at")


@slow
def test_it_can_be_stopped_while_it_waits_for_a_node(tmp_path, nodes, qwen_toys):
    file = write_cluster(
        tmp_path / "c.toml", model="dense", topology="routed", address=nodes.address, combined={"cpus": 99}
    )
    line = command("cluster", file, "--repo", qwen_toys.root, "--rest-port", 0, "--no-grpc")
    with subprocess.Popen(line, env=nodes.environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("[combined] waits for a node" in said for said in process.stderr)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@slow
def test_a_frozen_worker_ends_its_stream_and_is_replaced(tmp_path, nodes, qwen_toys):
    with cluster(
        tmp_path / "c.toml", qwen_toys.root, nodes, model="dense", topology="routed", combined=SMALL
    ) as server:
        stream = server.endless("dense")
        (frozen := replicas(nodes.processes[0], "combined")[0]).send_signal(signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="worker ended"):
            list(stream)
        eventually(lambda: server.fetch("/health")[0] == 503)
        assert sdks.ask_chat(server, CASES["dense"][0], False) == sdks.expected(CASES["dense"][0])
        assert has_ended(frozen)


@slow
def test_a_busy_role_gets_another_replica(tmp_path, nodes, qwen_toys):
    role = SMALL | {"max_replicas": 2, "max_sequences": 4}
    with cluster(tmp_path / "c.toml", qwen_toys.root, nodes, model="dense", topology="routed", combined=role) as server:
        stop = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            streams = [pool.submit(survives, server.endless("dense"), stop) for _ in range(4)]
            try:
                eventually(lambda: len(replicas(nodes.processes[0], "combined")) == 2)
            finally:
                stop.set()
        assert all(stream.result() for stream in streams)


@slow
def test_losing_a_node_loses_only_the_streams_that_it_was_decoding(tmp_path, nodes, qwen_toys):
    doomed, outcomes, stop = nodes.add(cpus=4), [], threading.Event()
    fields = {"model": "dense", "topology": "P/D", "local_prompt_tokens": 0, "prefill": TWO, "decode": TWO}

    def client(number):
        case = [case for case in CASES["dense"] if "image" not in case["id"]][number]
        while not stop.is_set():
            body = case["request"] | {"model": "dense", "temperature": 0, "stream": True}
            status, text, _ = server.fetch("/v1/chat/completions", body | {"cache_salt": f"{number} {len(outcomes)}"})
            assert status == 200, text  # a failure before the first token would have a status of its own
            chunks = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
            if "error" in chunks[-1]:
                assert "worker ended before the reply did" in text
            else:
                assert (
                    "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == case["message"]["content"]
                )
            outcomes.append("cut" if "error" in chunks[-1] else "whole")

    with cluster(tmp_path / "c.toml", qwen_toys.root, nodes, **fields) as server, ThreadPoolExecutor(8) as pool:
        assert [len(replicas(doomed, role)) for role in ("prefill", "decode")] == [1, 1]
        streams = [pool.submit(survives, server.endless("dense"), stop) for _ in range(2)]  # one for each decoder
        clients = [pool.submit(client, number) for number in range(6)]
        try:
            eventually(lambda: len(outcomes) > 12)
            kill(doomed)
            then = len(outcomes)
            eventually(lambda: len(outcomes) > then + 30 and len(replicas(nodes.processes[0], "decode")) == 2)
        finally:
            stop.set()
        for future in clients:
            future.result()
        assert outcomes.count("cut") <= 6 and outcomes[-6:] == ["whole"] * 6
        assert sorted(stream.result() for stream in streams) == [False, True]
        assert server.metric("requests_total", outcome="failed") == 1 + outcomes.count("cut")
        assert server.fetch("/health")[0] == 200
