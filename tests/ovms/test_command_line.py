import json
import os

import numpy as np
import openai
import pytest
import tritonclient.grpc

from ovserve.cli.main import main
from tests.support.classic import factor, infer, write_scaler
from tests.support.hub import Hub, run_cli
from tests.support.models import TOY, unpack, user
from tests.support.ovms import LLM_GRAPH
from tests.support.server import eventually, free_port, started

SUM = {"messages": user("What is 37 + 45?"), "temperature": 0}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(("inner", "graph"), [(".", False), ("1", True)])
def test_an_export_is_served_flat_or_under_a_version(tmp_path, inner, graph):
    unpack("dense-awq", (home := tmp_path / "my modèl") / inner)
    (home / "model_cache").mkdir()
    (home / "model_cache/123.blob").touch()
    if graph:
        (home / "graph.pbtxt").write_text(LLM_GRAPH)
    before = snapshot(home)
    with started(
        "--model_path", home, "--model_name", "m", "--rest_port", free_port(), "--port", free_port()
    ) as server:
        assert (
            server.fetch("/v3/chat/completions", {"model": "m"} | SUM)[1]["choices"][0]["message"]["content"]
            == "The sum is 82."
        )
        assert server.fetch("/v3/models")[1]["data"][0]["id"] == "m"
        status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": "OK"}}
        assert server.fetch("/v1/config")[1] == {"m": {"model_version_status": [status]}}
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            assert client.is_model_ready("m")
        assert "stages on the CPU" in server.log and "genai" not in server.log
        assert ("8 clients at once" in server.log) == graph
        if graph:
            with pytest.raises(openai.BadRequestError, match="at most 100"):
                server.chat.completions.create(model="m", max_tokens=101, **SUM)
    assert snapshot(home) == before


def test_an_empty_folder_is_reported_once_and_served_when_it_fills(tmp_path):
    with started(
        "--model_path",
        tmp_path,
        "--model_name",
        "m",
        "--rest_port",
        free_port(),
        "--file_system_poll_wait_seconds",
        0.05,
    ) as server:
        assert [server.fetch("/v2/health/ready")[0], *(factor(server, "m") for _ in range(3))] == [503, 404, 404, 404]
        assert server.log.count("holds no model that can be read; put") == 1
        write_scaler(tmp_path / "1", 3)
        eventually(lambda: server.fetch("/v2/health/ready")[0] == 200)
        assert (factor(server, "m"), server.grpc) == (3, None)


def test_a_config_is_reloaded(tmp_path):
    write_scaler(tmp_path / "a/1", 2)
    write_scaler(tmp_path / "b/1", 3, (1, 2, 1, 3))
    (tmp_path / "b/1/mapping_config.json").write_text('{"inputs": {"x": "image"}}')
    (tmp_path / "bad/1").mkdir(parents=True)
    (tmp_path / "bad/1/model.xml").write_text("<net")

    def configure(*models):
        (tmp_path / "config.json").write_text(json.dumps({"model_config_list": [{"config": m} for m in models]}))

    def reload(*models):
        configure(*models)
        return server.fetch("/v1/config/reload", b"")[:2]

    configure({"name": "a"})
    with started(
        "--config_path", tmp_path / "config.json", "--rest_port", free_port(), "--file_system_poll_wait_seconds", 0
    ) as server:
        assert (reload({"name": "a"})[0], factor(server, "a")) == (200, 2)
        assert (reload({"name": "a", "colour": 1})[0], factor(server, "a")) == (412, 2)

        status, states = reload(
            {"name": "a", "shape": "(2,3)"}, {"name": "b", "layout": "NHWC:NCHW", "batch_size": "auto"}, {"name": "bad"}
        )
        assert (status, states["bad"]["model_version_status"][0]["status"]["error_code"]) == (201, "UNKNOWN")
        assert (factor(server, "a"), infer(server, "a", np.ones((2, 3)))[0]) == (400, 200)
        images = np.arange(12).reshape(2, 1, 3, 2)
        assert infer(server, "b", images, "image") == (200, (3 * images.transpose(0, 3, 1, 2)).ravel().tolist())

        assert (reload({"name": "b"})[0], factor(server, "a")) == (201, 404)


@pytest.mark.slow
def test_a_pull_keeps_its_options_for_the_server(tmp_path):
    hub = Hub(tmp_path / "home")
    hub.folders["org/toy"] = TOY
    source = ["--source_model", "org/toy", "--model_repository_path", tmp_path / "repo"]
    named = ["--model_name", "n"]
    try:
        done = run_cli("--pull", *source, *named, "--task", "text_generation", "--max_num_seqs", 3, env=hub.environment)
    finally:
        hub.close()
    assert done.returncode == 0, done.stderr
    assert run_cli("--list_models", *source[2:]).stdout.splitlines()[1].split()[:3] == ["org/toy", "1", "int8"]
    with started(*source, "--rest_port", free_port(), key="k", env=hub.environment | {"API_KEY": "k"}) as server:
        assert server.chat.completions.create(model="org/toy", **SUM).choices[0].message.content == "The sum is 82."
        assert (server.fetch("/v3/models")[0], "3 clients at once" in server.log) == (401, True)
    with started(*source[2:], *named, "--target_device", "CPU", "--rest_port", free_port()) as server:
        assert server.chat.completions.create(model="n", **SUM).choices[0].message.content == "The sum is 82."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cpu_extension", "x.so"], "doesn't support --cpu_extension"),
        (["--draft_source_model=a/b"], "doesn't support --draft_source_model"),
        (["--task", "image_generation"], "'image_generation' for `task`"),
        (["--model_path", "gs://bucket"], "cloud storage"),
        (["--model_version_policy", "latest"], "model_version_policy is not valid"),
        (["--config_path", os.devnull], "--model_name is for one model"),
        (["--gguf_filename", "q4.gguf"], "q4.gguf is in GGUF"),
        (["--pull", "--add_to_config"], "can't be given together"),
        (["--rest_port", "0"], "Give --rest_port"),
        (["--source_model", "../outside"], "can't be a model's name"),
    ],
)
def test_what_isnt_supported_is_refused_by_name(tmp_path, capsys, arguments, message):
    assert main(["--model_name", "m", "--model_path", str(tmp_path), "--rest_port", str(free_port()), *arguments]) == 1
    assert message in capsys.readouterr().err
