"""Checkpoints as trainers, wrappers and uploads leave them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ovserve
from tests.support.checkpoints import EMBEDDINGS, LANGUAGE, SHARD, in_shards, toy_tensors, weights_of, write_checkpoint
from tests.support.models import DIRECT, TOY, random_tokens, reference_logits, write_random_model

TENSORS, ONE = toy_tensors(), np.ones(4, np.float32)
TWO = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
STALE = {key: np.zeros_like(tensor) for key, tensor in TENSORS.items()}


def renamed(*changes):
    tensors = TENSORS
    for old, new in changes:
        tensors = {key.replace(old, new, 1): tensor for key, tensor in tensors.items()}
    return {"model.safetensors": tensors}


def split(word):
    return [{key: tensor for key, tensor in TENSORS.items() if (word in key) == side} for side in (False, True)]


@pytest.fixture
def pull(tmp_path, hub):
    def from_files(files, *, precision="fp16", remote=False, **options):
        hub.folders["org/tune"] = folder = write_checkpoint(tmp_path / "tune", files, **options)
        return ovserve.Repository(tmp_path / "repo").pull("org/tune" if remote else str(folder), precision=precision)

    return from_files


def test_a_head_of_its_own_is_used_though_the_config_ties_it(pull):
    ids, head = json.loads((TOY / "tokenizer.json").read_bytes())["model"]["vocab"], TENSORS[EMBEDDINGS].copy()
    head[[ids["8"], ids["9"]]] = head[[ids["9"], ids["8"]]]
    version = pull({"model.safetensors": TENSORS | {"lm_head.weight": head}}, precision="int4")
    with ovserve.LLM(version.folder) as llm:
        assert llm.chat("What is 37 + 45?", **DIRECT).text == "The sum is 92."


def test_a_saved_copy_of_a_tied_head_takes_no_room(pull, toy):
    version = pull({"model.safetensors": TENSORS | {"lm_head.weight": TENSORS[EMBEDDINGS]}}, precision="int4")
    assert (weights_of(version), version.manifest.rescoring_stage) == (weights_of(toy), "embeddings")


LAYOUTS = {
    "nested tower": renamed(("model.visual.", f"{LANGUAGE}visual.")),
    "repeated root": renamed((LANGUAGE, f"{LANGUAGE}language_model."), ("model.visual.", "vision_tower.")),
    "wrapped": renamed(("", "base_model.model.module."), (".mlp.", "._checkpoint_wrapped_module.mlp.")),
    "no prefix": renamed((LANGUAGE, ""), ("model.visual.", "visual."), ("mtp.", "draft.")),
    "the head stands for the pair": renamed((EMBEDDINGS, "lm_head.weight")),
    "buffers": {"model.safetensors": TENSORS | {f"{LANGUAGE}layers.3.self_attn.rotary_emb.inv_freq": ONE}},
    "no index": in_shards(TENSORS, *TWO),
    "any names": in_shards(TENSORS, "a.safetensors", "b.safetensors"),
    "stale index, one file": renamed(),
    "stale index, other shards": in_shards(TENSORS, *TWO),
    "good index, a tower that it lacks": dict(zip((SHARD, "visual.safetensors"), split("visual"), strict=True)),
}


@pytest.mark.parametrize(
    ("name", "remote"), [(name, False) for name in LAYOUTS] + [(name, True) for name in LAYOUTS if "index" in name]
)
def test_every_layout_gives_the_same_model(pull, toy_fp16, caplog, name, remote):
    version = pull(LAYOUTS[name], index=" index," in name, remote=remote)
    assert (weights_of(version), caplog.messages) == (weights_of(toy_fp16), [])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"model.safetensors": TENSORS | {"v_head.summary.weight": ONE}}, {}, "no use for v_head.summary.weight"),
        (renamed(), {"vision_config": None}, "no use for model.visual."),
        (renamed() | {"adapter_model.safetensors": {"base_model.lm_head.weight": ONE}}, {}, "is an adapter"),
        (renamed() | {SHARD: STALE}, {"index": True}, f"{SHARD} of"),
    ],
)
def test_what_is_left_out_is_named(pull, toy_fp16, caplog, files, options, message):
    assert weights_of(pull(files, **options))["head.bin"] == weights_of(toy_fp16)["head.bin"]
    assert message in caplog.text


def added(key):
    return {"model.safetensors": TENSORS | {key: ONE}}


REFUSED = {
    r"no place for \(.*up_proj.bias": added(f"{LANGUAGE}layers.1.mlp.up_proj.bias"),
    r"no place for \(.*deepstack": added("model.visual.deepstack_merger_list.0.norm.weight"),
    r"no place for \(lm_head.dense": added("lm_head.dense.weight"),
    "PEFT adapter that isn't merged": added(f"{LANGUAGE}layers.1.mlp.up_proj.lora_A.default.weight"),
    "a decoder under both": added("teacher.layers.0.input_layernorm.weight"),
    "lacks the tensor model.visual.pos_embed": {"model.safetensors": split("pos_embed")[0]},
    f"has no {TWO[1]}": {TWO[0]: TENSORS},
    "delete the shards that are outdated": in_shards(TENSORS, *TWO) | {SHARD: STALE},
    "is in both": dict.fromkeys(TWO, TENSORS),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_answer_wrongly_is_refused(pull, message):
    with pytest.raises(ovserve.ModelError, match=message):
        pull(REFUSED[message])


@pytest.mark.slow
def test_shards_with_no_index_are_exported_too(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2}
    source, tokens = write_random_model(tmp_path / "source", config), random_tokens(12)
    expected = reference_logits(source, tokens)[-1].argmax()
    for name, tensors in in_shards(load_file(source / "model.safetensors"), *TWO).items():
        save_file(tensors, source / name, {"format": "pt"})
    (source / "model.safetensors").unlink()
    with ovserve.LLM(ovserve.Repository(tmp_path / "repo").pull(str(source), precision="fp16").folder) as llm:
        assert llm.complete(tokens, temperature=0, max_tokens=1).tokens == [expected]


def test_mlxs_own_layout_is_named(pull):
    with pytest.raises(ovserve.ModelError, match="MLX format"):
        pull(renamed(), metadata={"format": "mlx"})
