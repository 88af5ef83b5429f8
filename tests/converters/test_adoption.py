import numpy as np
import pytest

import ovserve
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.runtime import ov
from tests.support.forms import EACH_ISA, EXACT, Driver, cut, form_logits, max_error, typical_error
from tests.support.models import CASES, DIRECT, edit_json, unpack

TOKENS = CASES[5]["prompt_ids"]


def exported_logits(folder):
    core, ids, properties = ov.Core(), np.array([TOKENS]), EXACT | {"KV_CACHE_PRECISION": "f32"}
    inputs = {"attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
    positions = np.arange(len(TOKENS))[None]
    if (folder / "openvino_model.xml").exists():
        graph, inputs = "openvino_model.xml", inputs | {"input_ids": ids, "position_ids": positions}
    else:
        embedded = core.compile_model(folder / "openvino_text_embeddings_model.xml", "CPU", EXACT)(ids)[0]
        graph = "openvino_language_model.xml"
        inputs |= {"inputs_embeds": embedded, "position_ids": np.stack([positions] * 4)}
    return core.compile_model(folder / graph, "CPU", properties).create_infer_request().infer(inputs)["logits"][0]


@pytest.fixture(scope="module", params=["dense-awq", "moe", "qwen3_moe", "qwen2", "qwen3_moe-1.27", "qwen3-1.23"])
def adopted(request, repository, tmp_path_factory):
    source = unpack(request.param, tmp_path_factory.mktemp("export") / f"export-{request.param}")
    return source, repository.pull(str(source)), exported_logits(source)


@pytest.mark.parametrize("form", ["stored", "cpu", "paged", "gather"])
def test_logits_match_the_export(adopted, form):
    _, version, expected = adopted
    assert max_error(form_logits(version.folder, form, cut(TOKENS, 100, 101)), expected) < 1e-2


@pytest.mark.parametrize("isa", EACH_ISA)
def test_zero_points_and_awq_scales_with_quantised_activations(adopted, isa):
    _, version, expected = adopted
    assert typical_error(Driver(version.folder, isa, exact=False).logits(cut(TOKENS, 100, 101)), expected) < 0.05


@pytest.mark.parametrize("adopted", ["dense-awq", "moe"], indirect=True)
def test_constants_are_unchanged_and_the_model_answers(adopted, repository):
    source, version, _ = adopted
    original, stored = (source / "openvino_language_model.bin").read_bytes(), StoredModel(version.folder)
    matrix = stored.weights("layers_000").matrix("layers.3.self_attn.o_proj", 256, 256)
    assert (matrix.input_scales is not None, matrix.zeros is None) == ("awq" in source.name,) * 2
    assert all(part.values.tobytes() in original for part in matrix.parts)
    with ovserve.LLM(source, repository.root) as llm:
        assert llm.chat("What is 37 + 45?", **DIRECT).text == "The sum is 82."


def replace_in_graph(old, new):
    def change(folder):
        path = folder / "openvino_model.xml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    return change


FAULTS = {
    "0 SiLUs": replace_in_graph('type="Swish"', 'type="Gelu"'),
    "unexpected Tanh": replace_in_graph('type="Sqrt"', 'type="Tanh"'),
    "type nf4": replace_in_graph('element_type="u4"', 'element_type="nf4"'),
    "Add before the first layer": lambda folder: edit_json(folder / "config.json", num_hidden_layers=1),
    "the shape": lambda folder: edit_json(folder / "config.json", intermediate_size=64),
    "biases for": lambda folder: edit_json(folder / "config.json", model_type="llama"),
    "openvino_model.xml .* truncated": replace_in_graph("</net>", ""),
    "openvino_model.bin .* truncated": lambda folder: (folder / "openvino_model.bin").write_bytes(b"pointer"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_unknown_pattern_is_refused(tmp_path, message):
    FAULTS[message](source := unpack("qwen2", tmp_path / "export"))
    with pytest.raises(ovserve.ModelError, match=message):
        ovserve.Repository(tmp_path / "repo").pull(str(source))
    assert not list((tmp_path / "repo").iterdir())


def test_an_export_takes_no_precision(tmp_path):
    with pytest.raises(ovserve.ModelError, match="taken as they are"):
        ovserve.Repository(tmp_path / "repo").pull(str(unpack("qwen2", tmp_path / "export")), precision="int8")
