"""Every form against transformers in float32."""

import os
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer

from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.kernels.isa import ISAS
from tests.support.forms import Driver, cut, form_logits, max_error, stored_logits, typical_error
from tests.support.models import CASES, ROOT, TOY, random_tokens, reference_logits, write_random_model

TOLERANCE = 1e-2
FORMS = ["stored", "cpu", "paged"]
PASSAGE = """<|im_start|>user
Why does bread rise, and why does it stop? Explain it in 3 steps, then write `def rise(hours): ...`.<|im_end|>
<|im_start|>assistant
Yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading has stretched the gluten into sheets,
which trap the gas in thousands of small bubbles. In the oven the yeast dies at about 60 degrees, the starch sets,
and the loaf keeps its shape."""

SMALL = {"hidden_size": 96, "intermediate_size": 100, "num_hidden_layers": 2, "max_position_embeddings": 512}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}
DELTA = SMALL | HEADS | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
SCALED = {"factor": 4.0, "rope_theta": 1000.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", **SMALL, **HEADS},
    "qwen2-yarn": {"model_type": "qwen2", **SMALL, **HEADS, "rope_parameters": {"rope_type": "yarn", **SCALED}},
    "qwen3": {"model_type": "qwen3", **SMALL, **HEADS, "head_dim": 48, "tie_word_embeddings": True},
    "llama3": {
        "model_type": "llama",
        **SMALL,
        "num_attention_heads": 3,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
    },
    "three-value-heads-for-each-key": {
        "model_type": "qwen3_5_text",
        **DELTA,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 48,
        "attention_bias": True,
    },
    "odd-head-sizes": {
        "model_type": "qwen3_5_text",
        **DELTA,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 37,
        "linear_value_head_dim": 21,
        "linear_conv_kernel_dim": 3,
    },
}


@pytest.fixture(scope="module", params=["toy", "smol"])
def real_model(request):
    if request.param == "toy":
        longest = max(CASES, key=lambda case: len(case["prompt_ids"]))
        source, tokens = TOY, longest["prompt_ids"][-330:]
    else:
        source = request.getfixturevalue("smol_source")
        tokens = Tokenizer.from_file(f"{source}/tokenizer.json").encode(PASSAGE).ids
    return request.getfixturevalue(f"{request.param}_fp16").folder, tokens, reference_logits(source, tokens)


@pytest.fixture(scope="module", params=FAMILIES)
def random_model(request, repository, tmp_path_factory):
    source = write_random_model(tmp_path_factory.mktemp(request.param), FAMILIES[request.param])
    tokens = random_tokens(150)
    return source, repository.pull(str(source), precision="fp16").folder, tokens, reference_logits(source, tokens)


@pytest.mark.parametrize("form", FORMS)
def test_real_models_match_whole_and_in_chunks(real_model, form):
    folder, tokens, expected = real_model
    assert max_error(form_logits(folder, form, [tokens]), expected) < TOLERANCE
    assert max_error(form_logits(folder, form, cut(tokens, 1, 2, 31, 32, 33, 90, 91)), expected) < TOLERANCE


@pytest.mark.parametrize("real_model", ["toy", pytest.param("smol", marks=pytest.mark.slow)], indirect=True)
def test_a_cold_start_and_a_warm_one_match(real_model, tmp_path):
    folder, tokens, expected = real_model
    script = (
        "import sys, pathlib, numpy\n"
        "from tests.support.forms import form_logits\n"
        f"logits = [form_logits(pathlib.Path(sys.argv[1]), form, [{tokens}], cache=sys.argv[3])"
        f" for form in {FORMS}]\n"
        "numpy.save(sys.argv[2], logits)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    kernels = []
    for start in ("cold", "warm"):
        command = [sys.executable, "-c", script, folder, tmp_path / f"{start}.npy", tmp_path / "stages"]
        subprocess.run(command, env=environment, cwd=ROOT, check=True)
        kernels.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/ovserve/kernels/*")})
        assert kernels[-1] == kernels[0] != {}  # a kernel that was compiled again would be written again
        assert len(list((tmp_path / "stages").iterdir())) == len(StoredModel(folder).stages)
        assert max_error(np.load(tmp_path / f"{start}.npy"), expected) < TOLERANCE


@pytest.mark.parametrize("form", FORMS)
def test_families_match(random_model, form):
    _, folder, tokens, expected = random_model
    assert max_error(form_logits(folder, form, cut(tokens, 70, 71)), expected) < 1e-3


@pytest.mark.parametrize("isa", ISAS)
def test_each_instruction_set_matches(toy, toy_fp16, isa):
    pieces = cut(CASES[0]["prompt_ids"] * 3, 17, 18)
    assert max_error(Driver(toy_fp16.folder, isa).logits(pieces), stored_logits(toy_fp16.folder, pieces)) < 1e-3
    quantised = Driver(toy.folder, isa, exact=False).logits(pieces)
    assert typical_error(quantised, stored_logits(toy.folder, pieces)) < 0.05


@pytest.mark.parametrize("random_model", ["odd-head-sizes"], indirect=True)
@pytest.mark.parametrize("precision", ["int4", "int4-mixed", "int8"])
def test_compressed_forms_agree_where_groups_dont_divide(repository, random_model, precision):
    source, _, tokens, expected = random_model
    folder = repository.pull(str(source), precision=precision).folder
    stored = stored_logits(folder, [tokens])
    assert np.corrcoef(stored.ravel(), expected.ravel())[0, 1] > (0.995 if precision == "int8" else 0.9)
    for form in ("cpu", "paged"):
        assert max_error(form_logits(folder, form, [tokens]), stored) < TOLERANCE
        assert typical_error(form_logits(folder, form, [tokens], exact=False), stored) < 0.05
