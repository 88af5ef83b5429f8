import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import ovserve
from ovserve.common.manifest import describe_file
from ovserve.converters.calibration import Calibration
from ovserve.converters.recipe import choose_bits, load_recipe
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.runtime import ov, text_core
from tests.support.checkpoints import SHARD
from tests.support.forms import Driver
from tests.support.hub import run_cli
from tests.support.models import TOY, copy_toy, edit_json, random_tokens

NORM = "model.language_model.layers.5.input_layernorm.weight"


@pytest.mark.parametrize(
    ("precision", "expected"),
    [("int4", [4, 4, 4, 8, 16, 8, 4]), ("int4-mixed", [4, 8, 8, 8, 16, 8, 4]), ("int8", [8, 8, 8, 8, 16, 8, 8])],
)
def test_recipes(precision, expected):
    layer = ["mlp.up_proj", "self_attn.q_proj", *(f"linear_attn.{x}" for x in ("in_proj_z", "out_proj", "in_proj_a"))]
    names = [*(f"layers.0.{name}" for name in layer), "embeddings", "head"]
    assert [choose_bits(load_recipe(precision), name, 1024)[0] for name in names] == expected


def test_a_width_gets_the_largest_group_that_divides_it():
    chosen = [choose_bits(load_recipe("int4"), "head", width) for width in (1024, 576, 96, 4304, 7)]
    assert chosen == [(4, 128), (4, 64), (4, 32), (8, 4304), (8, 7)]


def test_stored_stages_hold_public_ops_and_the_recipes_types(toy):
    types = {}
    for path in toy.folder.glob("*.xml"):
        assert describe_file(path) == toy.manifest.files[path.name]
        if "tokenizer" not in path.name:
            for node in ov.Core().read_model(path).get_ops():
                assert node.type_info.version_id.startswith("opset")
                types[node.friendly_name] = node.get_output_element_type(0).get_type_name()
    names = ["layers.0.mlp.up_proj", "layers.0.linear_attn.out_proj", "layers.0.linear_attn.in_proj_a", "norm"]
    assert [types[name] for name in names] == ["i4", "i8", "f16", "f32"]


def test_a_matrix_of_many_slices_is_stored_whole(smol, smol_source):
    original = load_file(f"{smol_source}/model.safetensors")["model.embed_tokens.weight"].astype(np.float32)
    for name, tolerance in (("embeddings", 0.015), ("head", 0.3)):
        table = StoredModel(smol.folder).table(name)
        error = table.decompress() * (table.input_scales.values if table.input_scales else 1) - original
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(original)


def test_calibration_brings_int4_near_to_float(repository, smol, smol_fp16):
    rows = [line.split() for line in run_cli("compare", smol_fp16, smol, "--repo", repository.root).stdout.splitlines()]
    assert [row[0] for row in rows] == ["TEXT", "prose", "code", "chat", "all"]
    assert 0.05 < float(rows[-1][2]) < 0.2  # plain rounding gives about 0.3
    assert not list(smol.folder.glob("*.npy"))


def test_calibration_runs_the_model_itself(tmp_path, moe_source, monkeypatch):
    """Its last state is that of the stored stages, which shows that every matrix was given its true inputs."""
    monkeypatch.setattr(
        Calibration,
        "clean_up",
        lambda self: np.save(tmp_path / "final.npy", np.load(self._saved(len(self._stages) - 2))),
    )
    monkeypatch.setattr(
        Calibration, "_embedded", lambda _: Driver(plain, "cpu").embeddings.decompress(np.array(tokens))
    )
    repository, tokens = ovserve.Repository(tmp_path / "repo"), random_tokens(40)
    with monkeypatch.context() as patch:
        patch.setattr(Calibration, "clean_up", lambda _: None)
        plain = repository.pull(str(moe_source), precision="fp16").folder
    repository.pull(str(moe_source))
    (driver := Driver(plain, "cpu")).logits([tokens])
    np.testing.assert_allclose(np.load(tmp_path / "final.npy"), driver.final, atol=1e-2)


def rewrite_weights(source, change):
    tensors = load_file(source / SHARD)
    change(tensors)
    save_file(tensors, source / SHARD)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


FAULTS = {
    "'mamba', is not for text": lambda source: edit_json(source / "config.json", model_type="mamba"),
    "missing required field `vocab_size`": lambda source: edit_json(source / "config.json", text_config={}),
    "config.json .* is truncated": lambda source: truncate(source / "config.json"),
    "has no config.json": lambda source: (source / "config.json").unlink(),
    "has no tokenizer.json": lambda source: (source / "tokenizer.json").unlink(),
    "tokenizer can't be converted": lambda source: edit_json(source / "tokenizer.json", normalizer={"type": "Nmt"}),
    "safetensors of .* is truncated": lambda source: truncate(source / SHARD),
    "has no model.safetensors-00001": lambda source: (source / SHARD).unlink(),
    "has no safetensors weights": lambda source: [path.unlink() for path in source.glob("model.*")],
    "files beside it": lambda source: edit_json(source / "model.safetensors.index.json", weight_map={"a": "../b"}),
    f"lacks the tensor {NORM}": lambda source: rewrite_weights(source, lambda tensors: tensors.pop(NORM)),
    r"shape \(3,\)": lambda source: rewrite_weights(source, lambda tensors: tensors.update({NORM: tensors[NORM][:3]})),
    "holds NaN": lambda source: rewrite_weights(source, lambda tensors: tensors[NORM].fill(np.nan)),
    "generation_config.json .* not valid": lambda source: edit_json(source / "generation_config.json", top_p=7),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_model_gets_one_sentence_and_leaves_nothing(tmp_path, message):
    source = copy_toy(tmp_path / "source")
    FAULTS[message](source)
    with pytest.raises(ovserve.ModelError, match=message) as caught:
        ovserve.Repository(tmp_path / "repo").pull(str(source))
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.glob("repo/*"))


def test_files_as_people_save_them(tmp_path):
    source = copy_toy(tmp_path / "my modèle")
    edit_json(source / "tokenizer_config.json", chat_template=(source / "chat_template.jinja").read_text())
    (source / "chat_template.jinja").unlink()
    (source / "generation_config.json").unlink()
    for path in source.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    with ovserve.LLM(source, tmp_path / "dépôt x") as llm:
        assert llm.chat("What is 2 + 2?", temperature=0).text == "The sum is 4."


def test_a_pull_and_a_chat_use_no_torch_and_no_telemetry(tmp_path):
    script = f"""
import json, sys
events = []
sys.addaudithook(lambda name, _: name.startswith(("socket.connect", "socket.getaddr")) and events.append(name))
sys.modules["torch"] = None
import ovserve
ovserve.LLM({str(TOY)!r}, {str(tmp_path)!r}).chat("Hi", max_tokens=1)
import nncf.telemetry
loaded = [name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")]
print(json.dumps([events, loaded, isinstance(nncf.telemetry.telemetry, nncf.telemetry.wrapper.NNCFTelemetryStub)]))
"""
    # Nothing in the environment opts out.
    output = subprocess.check_output([sys.executable, "-c", script], env={"HOME": str(tmp_path)})
    assert json.loads(output) == [[], [], True]


def test_the_tokenizer_takes_the_same_characters_for_spaces_as_its_source(toy):
    source = Tokenizer.from_file(str(toy.folder / "tokenizer.json"))
    converted = text_core().compile_model(toy.folder / "openvino_tokenizer.xml", "CPU")
    for character in "\u180e\x85\xa0\u2003\u200b\x1c":
        text = f"a   {character}  {character}\n\n!{character}!\n b"
        assert converted([text])["input_ids"][0].tolist() == source.encode(text, add_special_tokens=False).ids
