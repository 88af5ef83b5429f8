"""Clients are told the context that a request will get."""

import asyncio
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ovserve.backends.genai_sizes import genai_sizes
from ovserve.catalog.entries import CatalogEntry
from ovserve.catalog.scanning import scan_entry
from ovserve.common.config import EngineConfig
from ovserve.converters.source import FolderSource
from ovserve.errors import ContextLengthError, ModelError
from ovserve.hosting.contexts import Contexts
from ovserve.placement.contexts import steady_context
from ovserve.placement.gpus import read_profile
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import measure_source
from tests.support.classic import write_scaler
from tests.support.models import edit_json, unpack
from tests.support.server import served
from tests.support.shapes import QWEN_4B

GIB = 1 << 30


@pytest.fixture
def size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_4B))
    return measure_source(FolderSource(tmp_path), None)


def told(server, name):
    shown = server.fetch("/api/show", {"model": name})[1]
    (context,) = (value for key, value in shown["model_info"].items() if key.endswith(".context_length"))
    assert shown["parameters"].split() == ["num_ctx", str(context)]
    return context


def given(server, name):
    status, body, _ = server.fetch("/v1/completions", {"model": name, "prompt": [5] * 300_000})
    assert status == 400, server.log
    return int(re.search(r"maximum context length is (\d+) tokens", body["error"]["message"])[1])


def test_it_is_the_same_before_a_load_after_it_and_beside_another_model(tmp_path, toy):
    for name in "ab":
        (tmp_path / name).symlink_to(toy.folder.parent)
    write_scaler(tmp_path / "classic", 2)
    edit_json(unpack("qwen2", tmp_path / "broken") / "config.json", model_type="other", max_position_embeddings="long")
    with served("--repo", tmp_path, "--cache-limit", "50MiB") as server:
        context = told(server, "a")
        assert context < 262_144 and not server.workers()
        listed = {model["id"]: model.get("max_model_len") for model in server.fetch("/v1/models")[1]["data"]}
        assert listed == {"a": context, "b": context, "broken": None, "classic": None}
        assert not server.fetch("/api/show", {"model": "classic"})[1]["parameters"]
        assert [given(server, "b"), given(server, "a"), told(server, "b")] == [context] * 3
        assert [model["context_length"] for model in server.fetch("/api/ps")[1]["models"]] == [context] * 2


def test_on_a_repository_the_option_is_a_ceiling(tmp_path, toy, smol):
    (tmp_path / "long").symlink_to(toy.folder.parent)
    (tmp_path / "short").symlink_to(smol.folder.parent)
    with served("--repo", tmp_path, "--context-length", 10_000, "--device", "CPU") as server:
        assert [told(server, "long"), told(server, "short"), given(server, "short")] == [10_000, 8192, 8192]


def test_a_promise_stands_as_free_memory_moves_unless_it_no_longer_fits(toy):
    (candidate,) = scan_entry(CatalogEntry("toy", toy.folder.parent, {"device": "CPU"})).candidates
    contexts = Contexts(model_budget := SimpleNamespace(shared=False))

    def forecast(mib):
        model_budget.total = mib << 20
        return asyncio.run(contexts.forecast(candidate))

    first = forecast(400)
    assert first < 262_144
    assert [forecast(4000), forecast(380), forecast(400)] == [first] * 3
    short = forecast(215)
    assert short < first == forecast(400)
    contexts.loaded(candidate, short)
    assert forecast(4000) == contexts.config(candidate).generation.context_length == short


def test_an_export_is_forecast_without_being_adopted(tmp_path, monkeypatch):
    monkeypatch.delattr("ovserve.backends.native.adopted")
    home, model_budget = unpack("dense-awq", tmp_path / "m"), SimpleNamespace(shared=False, total=300 << 20)
    forecasts = [
        asyncio.run(
            Contexts(model_budget).forecast(
                scan_entry(CatalogEntry("m", home, {"device": "CPU", "engine": e})).candidates[0]
            )
        )
        for e in ("auto", "genai")
    ]
    assert 512 < forecasts[0] < forecasts[1] == 262_144


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("profile", [None, "igpu", "arc-b580"])
@pytest.mark.parametrize("gib", [6, 9, 14, 64])
def test_a_promise_costs_no_stage_and_few_clients(size, gib, profile, shared):
    ram = gib * GIB
    gpu, settings = profile and read_profile(profile, ram), EngineConfig(context_ceiling=True, shares_memory=shared)
    free, context = Planner.here(size, EngineConfig(), ram, gpu).plan(), steady_context(size, settings, ram, gpu)
    fixed = Planner.here(size, replace(settings, context_length=context), ram, gpu).plan()
    assert fixed.context_length == context <= free.context_length
    assert context >= 0.8 * (min(32_768, free.context_length) if shared else free.context_length)
    assert [stage.device for stage in fixed.stages] == [stage.device for stage in free.stages]
    assert fixed.clients >= free.clients // (1 + shared)


def test_a_ceiling_that_doesnt_fit_is_lowered_and_a_demand_is_refused(size):
    asked = EngineConfig(context_length=262_144)
    with pytest.raises(ModelError, match="needs"):
        steady_context(size, asked, 6 * GIB, None)
    assert 8192 <= steady_context(size, replace(asked, context_ceiling=True), 6 * GIB, None) < 131_072


def test_on_openvino_genai_the_cache_holds_the_context(tmp_path):
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 3072}  # as Phi-3.5-mini
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131_072}))
    for settings, expected in (
        (EngineConfig(), (16_384, 4)),
        (EngineConfig(context_length=32_768), (32_768, 8)),
        (EngineConfig(context_length=32_768, context_ceiling=True), (32_768, 8)),
        (EngineConfig(context_length=200_000, context_ceiling=True), (16_384, 4)),
    ):
        assert genai_sizes(FolderSource(tmp_path), settings, 20 * GIB, None) == expected


def test_agents_know_the_words_of_an_overflow():
    message = str(ContextLengthError(600, 512, at_least=True))
    assert "This model's maximum context length is 512 tokens" in message  # LiteLLM, opencode and Cline
    assert re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", message).groups() == ("600", "511")  # Claude Code
