"""Each parser of ours, on damaged copies of good input. It may accept one, or refuse it in words."""

import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ovserve import ModelError, RequestError
from ovserve.catalog.ovms_config import read_config
from ovserve.chat.formats import FORMATS
from ovserve.chat.images import ImageReader
from ovserve.chat.media import read_media
from ovserve.chat.response_format import write_grammar
from ovserve.chat.tools import read_tools
from ovserve.cluster.config import read_cluster
from ovserve.common.config import EngineConfig
from ovserve.common.manifest import ImageSettings
from ovserve.common.request import Chat, parse
from ovserve.converters.shards import Shards
from ovserve.converters.source import FolderSource
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stored_weights import StoredWeights
from ovserve.ovms.graph import read_graph
from ovserve.protocols.http import parse_json
from ovserve.protocols.kserve.rest_tensors import RestRequest
from tests.support.images import image_part
from tests.support.models import ROOT, TOY_MOE
from tests.support.ovms import LLM_GRAPH

PIECES = [
    b"",
    b'"',
    b"{",
    b"}",
    b"[",
    b"]",
    b"\\",
    b"\xff",
    b"\0",
    b"-",
    b"0",
    b"9" * 25,
    b"1e999",
    b"null",
    b"[]",
    b"{}",
]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(PIECES)), min_size=1, max_size=3)
VALUES = [None, True, -1, 0, 10**30, 0.5, "", "#", [], [[]], {}, {"$ref": "#"}]
IMAGE = image_part(colors=["red"])["image_url"]["url"]
IR = """<net><layers><layer id="0" name="w" type="Const"><data element_type="f32" shape="2, 2" offset="0"/></layer>
<layer id="1" name="r" type="Result"/></layers><edges><edge from-layer="0" to-layer="1" to-port="0"/></edges></net>"""
PROPERTIES = {"a": {"$ref": "#/$defs/d"}, "b": {"anyOf": [{"type": "string", "enum": ["x"]}, {"type": ["array"]}]}}
SCHEMA = {
    "type": "object",
    "$defs": {"d": {"type": "integer", "const": 1}},
    "properties": PROPERTIES,
    "required": ["a"],
}
MODEL = {"name": "m", "base_path": "m", "nireq": 2, "shape": "(1,2)", "model_version_policy": {"latest": {}}}
INPUTS = [
    {"name": "x", "datatype": kind, "shape": [2], "data": data}
    for kind, data in (("INT32", [1, 2]), ("BYTES", ["a", "b"]))
]


def read_tensors(path):
    for name, tensor in RestRequest.read("m", path.read_bytes(), None).inference.inputs.items():
        tensor.check(name)


def read_ir(path):
    path.with_suffix(".bin").write_bytes(bytes(16))
    StoredWeights(path).floats("w", (2, 2))


def read_required_call(path):
    tools = read_tools(parse({"messages": [{}], "tool_choice": "required"} | parse_json(path.read_bytes()), Chat))
    for chat_format in FORMATS:
        write_grammar(None, tools, chat_format, lark=True)


PARSERS = {
    "graph.pbtxt": (LLM_GRAPH, read_graph),
    "ovms.json": ({"model_config_list": [{"config": MODEL}]}, read_config),
    "cluster.toml": ((ROOT / "configs/clusters/p-d.toml").read_text(), read_cluster),
    "config.json": (
        json.loads((TOY_MOE / "config.json").read_text()),
        lambda path: read_architecture(FolderSource(path.parent).read_json(path.name)),
    ),
    "model.safetensors": (
        safetensors.numpy.save({"w": np.ones((2, 2), np.float32)}),
        lambda path: Shards(FolderSource(path.parent), None).check("w", (2, 2)),
    ),
    "stage.xml": (IR, read_ir),
    "texts.json": ({"inputs": INPUTS[1:]}, read_tensors),
    "numbers.json": ({"inputs": INPUTS[:1]}, read_tensors),
    "tools.json": ({"tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}, read_required_call),
    "url.txt": (IMAGE, lambda path: read_media(path.read_text("latin-1"), EngineConfig())),
    "image.png": (
        read_media(IMAGE, EngineConfig()),
        lambda path: ImageReader(ImageSettings(1024, 4096, (0,) * 3, (1,) * 3), 32, 4096).read(path.read_bytes()),
    ),
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", PARSERS)
def test_damage_is_refused_in_words(tmp_path, name):
    sample, read = PARSERS[name]
    path, text = tmp_path / name, json.dumps(sample) if isinstance(sample, dict) else sample
    path.write_bytes(good := text.encode() if isinstance(text, str) else text)
    read(path)

    def attempt(data):
        path.write_bytes(data)
        with suppress(ModelError, RequestError):
            read(path)

    for holder, key in list(places(sample)):
        original = holder[key]
        for holder[key] in VALUES:
            attempt(json.dumps(sample).encode())
        holder[key] = original

    @given(EDITS)
    @settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    def edited(edits):
        data = good
        for share, length, piece in edits:
            data = data[: (start := int(share * len(data)))] + piece + data[start + length :]
        attempt(data)

    edited()
