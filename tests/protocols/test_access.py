import gzip
import socket
import ssl
import time
import urllib.request
from datetime import datetime

import grpc
import pytest
import tritonclient.grpc
import trustme
from tritonclient.utils import InferenceServerException

from ovserve.errors import ModelError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.protocols.access import Access, ForbiddenError
from ovserve.protocols.kserve import schema
from ovserve.protocols.operations import PROBES
from ovserve.protocols.rest import build_application
from tests.support.classic import write_scaler
from tests.support.hub import run_cli
from tests.support.server import eventually, served

KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    (folder / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    write_scaler(folder / "m", 2)
    allowed = ["--allowed-hosts", "API.example.com", "--allowed-origins", "https://app.example.com/"]
    with served("--repo", folder, "--api-key-file", folder / "key", *allowed) as server:
        yield server


def test_every_rest_route_but_the_probes_needs_the_key(server):
    routes = build_application(ModelHost(list, Limits()), Access()).router.routes()
    calls = {(route.method, route.resource.canonical.format(name="m", version=1)) for route in routes}
    assert len(calls) > 40
    for method, path in calls | {("GET", "/absent"), ("GET", "/health/../metrics")}:
        assert server.fetch(path, method=method)[0] == (200 if path in PROBES else 401), path
    for headers, status in ((KEY, 200), ({"X-Api-Key": "s3cret"}, 200), ({"Authorization": "Bearer s3crét"}, 401)):
        assert server.fetch("/v1/models", **headers)[0] == status


def test_a_request_that_cant_be_parsed_leaves_no_key_in_the_log(server):
    lines = [b"Authorization: Bearer s3cret\r", b"X-Api-Key s3cret", b"X-Api-Key: s3cret" + b"x" * 20_000]
    for line in lines:
        with socket.create_connection((server.base_url.host, server.base_url.port)) as connection:
            connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n" + line + b"\r\n\r\n")
            assert b" 400 " in connection.recv(100)
    eventually(lambda: server.log.count("not valid HTTP") == len(lines))
    assert "s3cret" not in server.log


def test_every_grpc_call_but_the_probes_needs_the_key(server):
    calls = [
        f"/{schema.SERVICE}/{call}"
        for call in (*schema.CALLS, schema.STREAM)
        if call not in ("ServerLive", "ServerReady")
    ]
    with grpc.insecure_channel(server.grpc) as channel:
        for call in (*calls, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(call)(b"", metadata=[("authorization", "Bearer wrong")])
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        assert client.is_server_live() and client.is_model_ready("m", headers={"authorization": KEY["Authorization"]})


def test_hosts(server):
    for host in ("localhost:8000", "[::1]:80", "10.0.0.2", "ovserve", "a.b.svc.cluster.local", "api.example.com:443"):
        assert server.fetch("/v1/models", Host=host, **KEY)[0] == 200, host
    for host in ("rebound.example.com", "localhost.example.com", "127.0.0.1.example.com", "[bad.example.com"):
        assert server.fetch("/v1/models", Host=host, **KEY)[0] == 403, host


def test_only_listed_origins_may_call(server):
    for origin in ("https://other.example.com", "null"):
        status, _, headers = server.fetch("/v1/models", Origin=origin, **KEY)
        assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    origin = "https://app.example.com"
    for method, extra, expected in (("OPTIONS", {}, 204), ("GET", KEY, 200), ("GET", {}, 401)):
        status, _, headers = server.fetch("/v1/models", method=method, Origin=origin, **extra)
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, origin)


def test_by_default_no_page_may_call_and_only_this_machine_may_unload():
    with pytest.raises(ForbiddenError):
        Access().check_origin("http://localhost:3000")
    with pytest.raises(ForbiddenError):
        Access().check_operator("192.0.2.1")
    for access, peer in ((Access(), "::ffff:127.0.0.1"), (Access(), "::1"), (Access("key"), "192.0.2.1")):
        access.check_operator(peer)


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        (
            "https://*.Example.com/",
            "https://a.example.com https://A.b.example.com",
            "https://example.com https://evil.com/.example.com https://a.example.com.evil.com https://evilexample.com "
            "http://a.example.com https://a.example.com:8443 https://evil.com#.example.com https://a@b.example.com",
        ),
        ("http://localhost:*", "http://localhost http://localhost:3000", "http://localhost:1.evil.com http://a:1"),
        ("https://a.example:443", "https://a.example", "https://a.example:4430 https://aXexample"),
        ("https://pr-*.example.com", "https://pr-7.example.com", "https://pr-a.b.example.com"),
        ("http://192.168.1.*:80", "http://192.168.1.20", "http://192.168.1.xyz http://192.168.1.2.evil.com"),
        ("http://[::1]:8080", "http://[::1]:8080", "http://[::1] http://1:8080"),
        ("chrome-extension://*", "chrome-extension://abcdef", "moz-extension://abcdef null"),
        ("file://", "file://", "null"),
        (
            "https://unused.example",
            "app://obsidian.md app://. app://- tauri://localhost http://tauri.localhost vscode-webview://0a1b "
            "vscode-file://vscode-app",
            "null file:// chrome-extension://abc https://app.example http://tauri.localhost:81 webapp://a app://a/b",
        ),
    ],
)
def test_patterns_of_origins(pattern, allowed, refused):
    access = Access(origins=(pattern,))
    for origin in allowed.split():
        access.check_origin(origin)
    for origin in refused.split():
        with pytest.raises(ForbiddenError, match="--allowed-origins"):
            access.check_origin(origin)


def test_a_refusal_gives_the_value_that_lets_the_origin_in():
    for origin in ("moz-extension://1f-2e", "http://localhost:3000", "file://"):
        with pytest.raises(ForbiddenError) as refusal:
            Access().check_origin(origin)
        Access(origins=(str(refusal.value).partition("--allowed-origins ")[2],)).check_origin(origin)


def test_a_pattern_that_cant_match_or_that_anyone_could_is_refused():
    never = "example.com *.example.com https://a.com/chat https:// https://a..com https://a.com:99999 https://bü.de"
    for pattern in (*never.split(), "https://*example.com", "https://example.*", "*://a.com"):
        with pytest.raises(ModelError, match="--allowed-origins can't take"):
            Access(origins=(pattern,))


def test_a_strangers_keep_alive_neither_unloads_nor_pins(tmp_path, toy):
    def ask(**fields):
        return server.fetch("/api/generate", {"model": "m", "stream": False} | fields, **peer)

    def seconds_left():
        (model,) = server.fetch("/api/ps")[1]["models"]
        return datetime.fromisoformat(model["expires_at"]).timestamp() - time.time()

    (tmp_path / "m").symlink_to(toy.folder.parent)
    peer = {"X_Forwarded_For": "192.0.2.1"}  # as a proxy on this machine says it
    with served("--repo", tmp_path) as server:
        for keep_alive in (0, "1ms", -1, "9999h"):
            status, body, _ = ask(prompt="What is 2 + 2?", keep_alive=keep_alive, options={"temperature": 0})
            assert (status, body["response"]) == (200, "The sum is 4.")
            assert 800 < seconds_left() <= 901
        assert (ask(keep_alive="0s")[0], ask(keep_alive=-1)[0]) == (403, 200)
        assert 800 < seconds_left() <= 901
        peer = {}
        assert ask(keep_alive=0)[1]["done_reason"] == "unload"
        eventually(lambda: not server.workers())


def test_a_compressed_body_is_refused(server):
    assert server.fetch("/v1/completions", gzip.compress(b"{}"), Content_Encoding="gzip", **KEY)[0] == 415


def test_a_port_in_use_is_an_error(server, tmp_path):
    done = run_cli("serve", "--repo", tmp_path, "--rest-port", 0, "--grpc-port", server.grpc.rpartition(":")[2])
    assert (done.returncode, done.stderr.count("\n"), "may be in use" in done.stderr) == (1, 1, True), done.stderr


def test_tls_on_both_transports(tmp_path):
    issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
    files = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    with served("--repo", tmp_path, "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key") as server:
        context = ssl.create_default_context(cafile=tmp_path / "ca")
        with urllib.request.urlopen(f"https://{server.address}/health", context=context) as response:
            assert response.status == 200
        with tritonclient.grpc.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=tmp_path / "ca"
        ) as client:
            assert client.is_server_live()
        with pytest.raises(OSError):
            server.fetch("/health")
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client, pytest.raises(InferenceServerException):
            client.is_server_live()
