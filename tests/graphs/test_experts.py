import re

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import ovserve
from tests.support.forms import EACH_ISA, Driver, cut, form_logits, max_error, stored_logits, typical_error
from tests.support.models import (
    MOE_CASES,
    TOY_MOE,
    copy_toy,
    edit_json,
    random_tokens,
    reference_logits,
    write_random_model,
)

FORMS = ["stored", "cpu", "paged", "gather"]
TOKENS = max(MOE_CASES, key=lambda case: len(case["prompt_ids"]))["prompt_ids"][-300:]
QWEN3_MOE = {"model_type": "qwen3_moe", "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 3}
QWEN3_MOE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 5, "num_experts_per_tok": 3}


def split_experts(tensors):
    for key in [key for key in tensors if key.endswith("experts.down_proj")]:
        block = key.removesuffix("down_proj")
        for index, (both, down) in enumerate(zip(tensors.pop(f"{block}gate_up_proj"), tensors.pop(key), strict=True)):
            parts = zip(("gate", "up", "down"), (*np.split(both, 2), down), strict=True)
            tensors |= {f"{block}{index}.{name}_proj.weight": part for name, part in parts}
    return tensors


def to_fp8(tensors):
    """As Qwen's: one scale for each block of 128 by 128. Gives the checkpoint, and the weights that it stands for."""
    stored, meant = dict(tensors), dict(tensors)
    for key in [key for key in tensors if re.search(r"language_model.*(_proj|_qkv|_z)\.weight", key)]:
        weight = tensors[key].astype(np.float32)
        peaks = np.maximum.reduceat(np.abs(weight), range(0, len(weight), 128), axis=0)
        scales = (np.maximum.reduceat(peaks, range(0, weight.shape[1], 128), axis=1) / 440).astype(ml_dtypes.bfloat16)
        spread = np.kron(scales.astype(np.float32), np.ones((128, 128), np.float32))[: len(weight), : weight.shape[1]]
        stored[key], stored[f"{key}_scale_inv"] = (weight / spread).astype(ml_dtypes.float8_e4m3fn), scales
        # Rounded as the fp16 recipe rounds, or a near tie in a router may fall the other way.
        meant[key] = (stored[key].astype(np.float32) * spread).astype(np.float16)
    return stored, meant


def rewritten(folder, tensors, **config):
    copy_toy(folder, TOY_MOE, **config)
    for path in folder.glob("model.*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=["fused", "per-expert", "fp8"])
def layout(request, moe_source, tmp_path_factory):
    """A checkpoint, and transformers' logits for it."""
    if request.param == "fused":
        return moe_source, reference_logits(moe_source, TOKENS)
    folder = tmp_path_factory.mktemp(request.param)
    tensors = split_experts({k: v for path in TOY_MOE.glob("*.safetensors") for k, v in load_file(path).items()})
    if request.param == "per-expert":
        return rewritten(folder / "split", tensors), reference_logits(moe_source, TOKENS)
    stored, meant = to_fp8(tensors)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return rewritten(folder / "fp8", stored, quantization_config=fp8), reference_logits(
        rewritten(folder / "f32", meant), TOKENS
    )


@pytest.mark.parametrize("stage_layers", [pytest.param(4, marks=pytest.mark.slow), 1])
def test_every_layout_matches_whole_and_in_stages(layout, tmp_path, monkeypatch, stage_layers):
    source, expected = layout
    monkeypatch.setattr("ovserve.graphs.stages._MAX_STAGE_LAYERS", stage_layers)
    repository = ovserve.Repository(tmp_path)
    version = repository.pull(str(source), "exact", "fp16")
    assert len(version.manifest.layer_stages) == 4 // stage_layers
    for form in FORMS:
        assert max_error(form_logits(version.folder, form, cut(TOKENS, 1, 2, 200)), expected) < 1e-2, form
    with ovserve.LLM(source, tmp_path / "int4") as llm:
        for case in MOE_CASES:
            assert llm.complete(case["prompt_ids"], temperature=0).tokens == case["output_ids"]


@pytest.mark.parametrize(
    "settings", [{"norm_topk_prob": True}, {"norm_topk_prob": False, "mlp_only_layers": [1]}], ids=str
)
def test_qwen3_moe_matches(repository, tmp_path, settings):
    source, tokens = (
        write_random_model(tmp_path, QWEN3_MOE | settings | {"moe_intermediate_size": 32}),
        random_tokens(150),
    )
    folder, expected = repository.pull(str(source), precision="fp16").folder, reference_logits(source, tokens)
    for form in FORMS:
        assert max_error(form_logits(folder, form, cut(tokens, 140, 141)), expected) < 1e-3, form


@pytest.mark.parametrize("isa", EACH_ISA)
@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_compressed_experts_on_each_instruction_set(repository, moe_source, moe, isa, precision):
    """At 4 bits the toy's experts have groups of 128 and of 64. Adopted exports cover zero points and 32."""
    folder = moe.folder if precision == "int4" else repository.pull(str(moe_source), "moe-int8", precision).folder
    pieces = cut(TOKENS, 1, 4, 11)
    expected = stored_logits(folder, pieces)
    assert max_error(Driver(folder, isa).logits(pieces), expected) < 1e-2
    assert typical_error(Driver(folder, isa, exact=False).logits(pieces), expected) < 0.1


@pytest.mark.parametrize(("form", "op"), [("paged", "GatherMatmul"), ("gather", "Gather")])
def test_the_gpu_forms_keep_experts_compressed(moe, form, op):
    nodes = Driver(moe.folder, form, exact=False).stages[0].model.get_runtime_model().get_ops()
    users = [node for node in nodes if any("4" in i.element_type.get_type_name()[:2] for i in node.input_values())]
    assert [node.get_rt_info()["layerType"].astype(str) for node in users].count(op) == 3 * 4


def test_experts_are_never_copied_into_anonymous_memory(repository, tmp_path, moe):
    sizes = {"hidden_size": 512, "num_hidden_layers": 1, "num_experts": 64, "moe_intermediate_size": 1024}
    source = write_random_model(tmp_path, QWEN3_MOE | sizes)
    folder = repository.pull(str(source), precision="int8").folder
    Driver(folder, "cpu", exact=False).logits([random_tokens(1)])  # compiles the kernels

    def anonymous():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before, driver = anonymous(), Driver(folder, "cpu", exact=False)
    driver.logits([random_tokens(200)])
    assert (folder / "layers_000.bin").stat().st_size > 96 << 20
    assert anonymous() - before < 32 << 20


def test_expert_widths_that_the_kernels_cant_read_are_refused(tmp_path):
    source = copy_toy(tmp_path / "source")
    edit_json(source / "config.json", **QWEN3_MOE, moe_intermediate_size=40, vocab_size=2112, max_position_embeddings=9)
    with pytest.raises(ovserve.ModelError, match="multiples of 32"):
        ovserve.Repository(tmp_path).pull(str(source))
