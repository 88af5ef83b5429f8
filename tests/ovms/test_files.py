import json

import pytest

from ovserve.catalog.entries import VersionPolicy
from ovserve.catalog.ovms_config import read_config
from ovserve.errors import ModelError
from ovserve.ovms.graph import read_graph, write_graph
from tests.support.ovms import LLM_GRAPH


def graph(tmp_path, text, **options):
    (tmp_path / "graph.pbtxt").write_text(text, **options)
    return read_graph(tmp_path / "graph.pbtxt")


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_graph(tmp_path, saved):
    read = graph(tmp_path, LLM_GRAPH.replace('"./"', '"caf\\303\\251 #1/"'), **saved)
    assert read.files == tmp_path / "café #1"
    assert read.settings == {
        "task": "generation",
        "device": "CPU",
        "plugin_config": {"NUM_STREAMS": "1"},
        "max_sequences": 8,
        "step_tokens": 256,
        "cache_limit": 1 << 30,
        "prefix_cache": False,
        "max_tokens": 100,
        "default_pooling": "cls",
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cache_size: 1", 'draft_models_path: "draft"', "doesn't support `draft_models_path`"),
        ("cache_size: 1", "cache_eviction_config { start_size: 1 }", "doesn't support `cache_eviction_config`"),
        ("qwen3coder", "mistral", "'mistral' for `tool_parser`"),
        ("cache_size: 1", "cache_size: lots", "'lots' for `cache_size`"),
        ("cache_size: 1", "cache_size: inf", "'inf' for `cache_size`"),
        ("HttpLLMCalculator", "ImageGenCalculator", "uses ImageGenCalculator"),
        ("node_options: {", "node_options: {{", "not a graph"),
        ('"./"', '"./', "not a graph"),
        (LLM_GRAPH[400:], "", "cut short"),
    ],
)
def test_what_a_graph_may_not_hold(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        graph(tmp_path, LLM_GRAPH.replace(old, new))


def test_a_written_graph_reads_back(tmp_path):
    write_graph(tmp_path / "graph.pbtxt", "embeddings", {"pooling": "LAST", "plugin_config": '{"A": "b"}'})
    settings = read_graph(tmp_path / "graph.pbtxt").settings
    assert (settings["task"], settings["pooling"], settings["plugin_config"]) == ("embeddings", "last", {"A": "b"})


def config(tmp_path, *models, **top):
    content = {"model_config_list": [{"config": model} for model in models]} | top
    (tmp_path / "config.json").write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    return read_config(tmp_path / "config.json")


def test_a_config(tmp_path):
    classic = {
        "name": "a",
        "base_path": "/models/a",
        "nireq": 2,
        "model_version_policy": {"specific": {"versions": [3]}},
    }
    a, b = config(tmp_path, classic, mediapipe_config_list=[{"name": "org/b"}], idle_unload_timeout_seconds=9)
    assert (str(a.home), a.settings, a.policy) == ("/models/a", {"parallel_calls": 2}, VersionPolicy(specific=(3,)))
    assert (b.home, b.policy, b.idle_seconds) == (tmp_path / "org/b", VersionPolicy(latest=1), 9)


@pytest.mark.parametrize(
    ("model", "top", "message"),
    [
        ({"base_path": "s3://bucket/a"}, {}, "cloud storage"),
        ({"stateful": True}, {}, "`stateful`"),
        ({"name": "../outside"}, {}, "can't be a model's name"),
        ({"model_version_policy": {"all": {}, "latest": {}}}, {}, "exactly one"),
        ({}, {"pipeline_config_list": [{}]}, "`pipeline_config_list`"),
        ({}, {"monitoring": {"metrics": {"metrics_list": []}}}, "`metrics_list`"),
        ({}, {"mediapipe_config_list": [{"name": "a"}]}, "twice"),
    ],
)
def test_what_a_config_may_not_hold(tmp_path, model, top, message):
    with pytest.raises(ModelError, match=message):
        config(tmp_path, {"name": "a"} | model, **top)
