"""What a server does when its memory, its connections or a model's threads are all asked for."""

import asyncio
import base64
import json
import re
import resource
import socket
import ssl
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme

from ovserve.graphs.runtime import ops
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.protocols.access import Access
from ovserve.protocols.grpc_connections import Inflow
from ovserve.protocols.server import Listener, serving
from tests.support.classic import factor, infer, save, write_scaler
from tests.support.images import draw, saved
from tests.support.models import user
from tests.support.server import eventually, served

CHAT = "/v1/chat/completions"
SUM = {"model": "llm", "messages": user("What is 1 + 2?"), "temperature": 0, "reasoning_effort": "none"}


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 256))


@pytest.fixture(scope="module")
def server(tmp_path_factory, qwen_toys):
    folder = tmp_path_factory.mktemp("bounds")
    (folder / "llm").symlink_to(qwen_toys.root / "dense")
    write_scaler(folder / "scaler", 2)
    flags = "--memory-limit", "1GiB", "--max-queue", 16
    with served("llm", "scaler", "--repo", folder, *flags, preexec_fn=few_descriptors) as server:
        yield server


def answer(server, **fields):
    status, body, _ = server.fetch(CHAT, SUM | fields)
    return body["choices"][0]["message"]["content"] if status == 200 else (status, body["error"]["message"])


def connect(address, sent=b""):
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), 60)
    with suppress(ConnectionError):
        connection.sendall(sent)
    return connection


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize("sent", [b"", b"GET / HT", head(30_000_000) + b"{"], ids=["silent", "headers", "body"])
def test_idle_connections_make_way(server, sent):
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connect(server.address, sent)) for _ in range(300)]
        assert answer(server) == "The sum is 3." and server.fetch("/health")[0] == 200
        with suppress(ConnectionError):
            assert not oldest.recv(1)
    assert re.findall(r"There are (\d+) connections", server.log) == ["168"]  # so the soft limit was raised
    assert "Traceback" not in server.log


def test_idle_grpc_connections_make_way(server):
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connect(server.grpc))
        eventually(lambda: "gRPC has" in server.log)
        channel = stack.enter_context(grpc.insecure_channel(server.grpc))
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=15, wait_for_ready=True) == b"\x08\x01"
        with pytest.raises(grpc.RpcError, match="may have 16 KiB"):
            check(bytes(1 << 20))


def test_headers_have_a_limit(server):
    sent = b"GET / HTTP/1.1\r\nHost: localhost\r\n" + b"X: %b\r\n" % (b"a" * 8000) * 15 + b"\r\n"
    with connect(server.address, sent) as connection, suppress(ConnectionError):
        assert not connection.recv(1)


@pytest.mark.parametrize("tls", [False, True])
def test_a_client_that_keeps_the_server_waiting_is_closed(tls, tmp_path):
    access, context, authority = Access(), None, trustme.CA()
    if tls:
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
        access = Access(certificate=pem, private_key=pem)
        authority.configure_trust(context := ssl.create_default_context())

    async def heard(port, sent, context):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
        writer.write(sent)
        received = b""
        with suppress(ConnectionError):
            while b"}" not in received[-1:] * (b" 408 " in received) and (piece := await reader.read(9999)):
                received += piece
        writer.transport.abort()
        return received[9:12]

    async def run():
        host = ModelHost(list, Limits(header_seconds=0.9, reader_seconds=0.5, keep_alive_seconds=0.5))
        async with serving(host, access, Listener(("127.0.0.1",), 0), None) as (url,), asyncio.timeout(60):
            port, whole = int(re.search(r":(\d+)/", url)[1]), b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
            clients = [(b"", None), (b"GET /he", context), (whole, context), (head(99) + b"{", context)]
            return await asyncio.gather(*(heard(port, *client) for client in clients))

    assert asyncio.run(run()) == [b"", b"", b"200", b"408"]


def test_what_could_never_fit_is_refused_by_name(server):
    arrays = json.dumps(SUM).encode()[:-1] + b', "unknown": [' + b"[]," * 5_000_000 + b"[]]}"
    status, body, _ = server.fetch(CHAT, arrays)
    assert status == 400 and "400,000 may be arrays or objects" in body["error"]["message"]
    status, body, _ = server.fetch("/tokenize", {"model": "llm", "prompt": "word " * 4_000_000})
    assert status == 413 and re.search(r"needs at least 1.\d GiB of memory.*--memory-limit", body["error"]["message"])
    photo = {"type": "image", "image": base64.b64encode(saved(draw(8900, 8900).convert("1"))).decode()}
    assert answer(server, messages=user([photo]))[0] == 413
    assert server.fetch("/tokenize", {"model": "llm", "prompt": "word " * 220_000})[1]["count"] > 220_000
    eventually(lambda: server.metric("request_memory_bytes") < 1 << 20)


def test_one_request_cant_fill_the_queue(server):
    with server.endless("llm", n=128):
        assert server.metric("requests_waiting") + server.metric("requests_running") >= 128
        assert answer(server) == "The sum is 3."


def test_large_tensors_as_numbers_keep_their_values(server):
    rows = np.random.default_rng(0).integers(-999, 999, (60_000, 3)).astype(np.float32) / 4
    assert infer(server, "scaler", rows) == (200, (2 * rows).ravel().tolist())
    tensor = {"name": "x", "datatype": "FP32", "shape": rows.shape, "data": rows.tolist()}
    assert (
        server.fetch("/v2/models/scaler/infer", {"inputs": [tensor]})[1]["outputs"][0]["data"][-1] == 2 * rows[-1, -1]
    )
    tensor["data"][-1][-1] = "1,2"
    assert "must be an array of FP32" in server.fetch("/v2/models/scaler/infer", {"inputs": [tensor]})[1]["error"]
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        (given := tritonclient.grpc.InferInput("x", [600_000, 3], "FP32")).set_data_from_numpy(np.tile(rows, (10, 1)))
        np.testing.assert_array_equal(client.infer("scaler", [given]).as_numpy("y")[-60_000:], 2 * rows)


def test_a_grpc_message_of_empty_fields_is_refused(server):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError, match="200,000 fields"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\x2a\x00" * 5_000_000)


@pytest.mark.slow
def test_a_worker_that_outgrows_the_limit_is_ended(tmp_path):
    x = ops.parameter([1, 3], np.float32, name="x")
    many = ops.broadcast(ops.reduce_max(x, [0, 1]), ops.convert(ops.reshape(x, [3], False), np.int64))
    save(tmp_path / "greedy", [x], {"y": ops.reduce_sum(ops.cum_sum(many, np.int64(0)), [0, 1])})
    write_scaler(tmp_path / "scaler", 2)
    with served("greedy", "scaler", "--repo", tmp_path, "--memory-limit", "1GiB") as server:
        infer(server, "greedy", [[1000, 1000, 300]])
        eventually(lambda: "Memory has run out, and greedy@1 holds" in server.log, 30)
        eventually(lambda: infer(server, "greedy", [[2, 2, 1]]) == (200, [12]))
        assert factor(server, "scaler") == 2 and server.metric("worker_restarts_total") == 1


@pytest.mark.slow
def test_the_largest_tensor_is_answered_where_there_is_room(tmp_path):
    write_scaler(tmp_path / "scaler", 2)
    rows = np.ones(((255 << 20) // 12, 3), np.float32)
    with served("scaler", "--repo", tmp_path) as server:

        def ask(kind, address):
            with kind.InferenceServerClient(address) as client:
                (given := kind.InferInput("x", list(rows.shape), "FP32")).set_data_from_numpy(rows)
                return client.infer("scaler", [given]).as_numpy("y")

        for kind, address in ((tritonclient.http, server.address), (tritonclient.grpc, server.grpc)):
            assert (ask(kind, address) == 2).all()


@pytest.mark.slow
def test_a_worker_lets_go_of_the_images_of_a_client_that_has_left(qwen_toys):
    image = {"type": "image", "image": base64.b64encode(saved(draw(1440, 1440))).decode()}
    body = json.dumps({"messages": user([image] * 100)}).encode()
    with served("dense", "--repo", qwen_toys.root) as server:
        with connect(server.address, head(len(body)) + body):
            eventually(lambda: server.metric("worker_memory_bytes") > 650 << 20 and server.metric("requests_running"))
        eventually(lambda: server.metric("worker_memory_bytes") < 450 << 20, 30)


def test_only_a_connection_that_floods_is_blamed():
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        inflow, address = Inflow(), f"127.0.0.1:{listener.getsockname()[1]}"
        quiet, flooding = clients = [stack.enter_context(connect(address, b"a")) for _ in range(2)]
        for accepted in [stack.enter_context(listener.accept()[0]) for _ in clients]:
            accepted.recv(1)
        assert [inflow.of(client.getsockname()) for client in clients] == [0, 0]
        flooding.sendall(bytes(20_000))
        eventually(lambda: inflow.of(flooding.getsockname()) == 20_000, 10)
        inflow.deliver(flooding.getsockname(), 20_000)
        assert inflow.of(flooding.getsockname()) <= inflow.of(quiet.getsockname()) == 0
