"""Requests that are generated from the server's own description, and requests past its limits."""

import copy
import json
from zlib import crc32

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.models import user
from tests.support.server import served

CHAT = "/v1/chat/completions"
SHORT_CHAT = {"model": "dense", "messages": user("Count from 1 to 3")}


@pytest.fixture(scope="module")
def server(qwen_toys):
    with served("dense", "--repo", qwen_toys.root, "--context-length", 512, "--no-grpc") as server:
        yield server


def aimed_at_the_model(description):
    """Or nearly every request would stop at an unknown name. Nothing may unload it."""
    description = copy.deepcopy(description)
    description["paths"] = {
        p: v for p, v in description["paths"].items() if not p.startswith("/v3") and "unload" not in p
    }
    for operation in (operation for methods in description["paths"].values() for operation in methods.values()):
        for parameter in operation["parameters"]:
            parameter["schema"] = {"enum": ["dense" if parameter["name"] == "name" else "1"]}
        fields = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
        if "model" in fields.get("properties", ()):
            fields["properties"] |= {"model": {"enum": ["dense"]}, "keep_alive": {"enum": [None, "5m", "x", -1]}}
    return description


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_no_generated_request_gets_a_server_error(server, examples):
    schema = schemathesis.openapi.from_dict(aimed_at_the_model(server.fetch("/openapi.json")[1]))
    schema.validate()
    answered, failures = set(), {}
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = list(schemathesis.GenerationMode) if operation.body else [schemathesis.GenerationMode.POSITIVE]

        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        @settings(
            max_examples=examples * len(modes),
            deadline=None,
            derandomize=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            send(case)
            # Among hundreds of fields one is nearly always refused, so a valid chat gets a few of them, one at a time.
            if case.path in (CHAT, "/api/chat") and isinstance(body := case.body, dict):
                for name in sorted(body, key=lambda name: crc32(f"{name}{len(body)}".encode(errors="replace")))[:3]:
                    case.body = SHORT_CHAT | {name: body[name]}
                    send(case)

        def send(case):
            response = case.call(base_url=f"http://{server.address}", timeout=120)
            if response.status_code >= 500 or b"server_error" in response.content:
                failures[case.path, response.text] = case.body
            answered.update([case.path] * (response.status_code == 200))

        check()
    assert not failures, server.log
    # So it did reach the model. Few examples may all be refused on a route that has many fields.
    reached = answered & {CHAT, "/api/chat"}
    assert len(reached) >= (2 if examples > 4 else 1)
    assert "Traceback" not in server.log and not server.metric("worker_restarts_total")


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


def tool(name="f", **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


REFERRING = {
    "$defs": {"d": {"enum": list(range(9000))}},
    "properties": {f"p{n}": {"$ref": "#/$defs/d"} for n in range(999)},
}
PAST_THE_LIMITS = {
    "10000": {"messages": user("a") * 10_001},
    "1024": {"tools": [tool(f"f{n}") for n in range(1025)]},
    "`tools` may be nested at most 100 deep": {"tools": [tool(**nested(100))]},
    "`response_format` may be nested at most 100": {"response_format": {"type": "json_schema", "schema": nested(400)}},
    "too large or too complex to enforce": {"tools": [tool(**REFERRING)], "tool_choice": "required"},
    "<= 64": {"stop": ["a"] * 65},
    "<= 128": {"n": 129},
    "maximum context length is 512 tokens": {"messages": user("word " * 600)},
    "at least": {"messages": user("word " * 6_000_000)},
    "33554432": {"messages": user("a" * (32 << 20))},
}


@pytest.mark.parametrize("named", PAST_THE_LIMITS)
def test_a_refusal_names_the_limit(server, named):
    status, body, _ = server.fetch(CHAT, {"messages": user("Hi")} | PAST_THE_LIMITS[named])
    assert status in (400, 413) and named in body["error"]["message"]


def test_a_number_past_64_bits_in_a_format_does_no_harm(server):
    body = {"messages": user("Hi"), "max_tokens": 2, "response_format": {"type": "json_object", "other": 10**30}}
    assert server.fetch(CHAT, body)[0] == 200


def test_a_body_of_brackets_is_refused(server):
    status, body, _ = server.fetch(CHAT, b'{"messages": ' + b"[" * 100_000)
    assert (status, body["error"]["message"]) == (400, "A request may be nested at most 100 deep.")
