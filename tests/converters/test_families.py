"""Families' checkpoints as they are published, and the exports that stay on openvino-genai."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ovserve
from ovserve.backends.opening import is_native
from ovserve.common.config import EngineConfig
from ovserve.graphs.families import read_architecture
from ovserve.repository.layouts import versions_in
from tests.support.checkpoints import LANGUAGE
from tests.support.families import MISTRAL
from tests.support.models import MOE_CASES, TOY_MOE, copy_toy, edit_json, unpack


@pytest.mark.parametrize(
    ("given", "window"), [({"sliding_window": None}, 0), ({}, 4096), ({"sliding_window": 32768}, 0)]
)
def test_mistrals_window_is_read_as_transformers_reads_it(given, window):
    config = {name: value for name, value in MISTRAL.items() if name != "sliding_window"}
    model = read_architecture(config | {"vocab_size": 100, "max_position_embeddings": 32768} | given)
    assert {layer.attention.window for layer in model.layers} == {window}


@pytest.mark.parametrize(("model_type", "native"), [("qwen2", True), ("mistral", False), ("qwen3_next", False)])
def test_an_export_stays_on_the_engine_that_it_was_stored_for(tmp_path, model_type, native):
    edit_json(unpack("qwen2", tmp_path / "m/1") / "config.json", model_type=model_type)
    (version,) = versions_in(tmp_path / "m", "m")
    assert is_native(version, EngineConfig()) == native


def as_qwen3_next(folder):
    """The MoE toy, with the keys, joined projections and config of Qwen3-Next."""
    config = json.loads((copy_toy(folder, TOY_MOE) / "config.json").read_text())["text_config"]
    tensors = {}
    for path in folder.glob("model.*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    tensors = {key.replace(LANGUAGE, "model."): value for key, value in tensors.items() if "visual" not in key}
    heads, keys = config["linear_num_key_heads"], config["linear_num_key_heads"] * config["linear_key_head_dim"]
    for module in [key.removesuffix("in_proj_z.weight") for key in tensors if "in_proj_z" in key]:
        qkv, z, b, a = (tensors.pop(f"{module}in_proj_{name}.weight") for name in ("qkv", "z", "b", "a"))
        for name, parts in (("qkvz", [*np.split(qkv, [keys, 2 * keys]), z]), ("ba", [b, a])):
            joined = np.concatenate([part.reshape(heads, -1, z.shape[1]) for part in parts], axis=1)
            tensors[f"{module}in_proj_{name}.weight"] = joined.reshape(-1, z.shape[1])
    save_file(tensors, folder / "model.safetensors")
    rope = config.pop("rope_parameters")
    config = {name: value for name, value in config.items() if name not in ("layer_types", "mtp_num_hidden_layers")}
    config |= {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], "rope_scaling": None}
    config |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_trained_model_in_qwen3_nexts_layout_gives_the_same_weights_and_keeps_its_mtp_head(tmp_path, moe_source):
    repository = ovserve.Repository(tmp_path / "repo")
    version, moe = (
        repository.pull(str(source), precision="int8") for source in (as_qwen3_next(tmp_path / "next"), moe_source)
    )
    for name in ("layers_000.bin", "head.bin", "mtp.bin"):
        assert version.manifest.files[name] == moe.manifest.files[name]
    with ovserve.LLM("next", repository.root) as llm:
        case = MOE_CASES[0]
        assert list(llm.complete(case["prompt_ids"], temperature=0).tokens) == case["output_ids"]
        assert llm._model.engine.speculator.head
