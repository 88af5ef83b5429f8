"""What can't be converted gets its format's name, and what to do."""

import shutil

import pytest

import ovserve
from ovserve.repository.layouts import problems_in
from tests.support.checkpoints import SHARD
from tests.support.models import TOY, copy_toy, edit_json


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("files", "model_type", "message"),
    [
        (["m-Q4_K_M.gguf"], None, "in GGUF.*; pull the model that it was made from"),
        (["m-Q4_K_M.gguf"], "qwen3_5", "in GGUF"),
        (["m-Q4_K_M.gguf"], "gemma3", "in GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], None, "PEFT adapter.*merge_and_unload"),
        (["adapter_model.safetensors"], "qwen3_5", "PEFT adapter"),
        (["pytorch_model.bin", "training_args.bin"], "qwen3_5", "pickled weights.*save_pretrained"),
        (["params.json", "consolidated.safetensors"], None, "Mistral's own format"),
        (["model_index.json"], None, "Diffusers"),
        (["README.md"], None, "has no config.json"),
    ],
)
def test_a_format_is_known_by_its_files(tmp_path, hub, files, model_type, message, remote):
    hub.folders["org/m"] = folder = tmp_path / "m"
    folder.mkdir()
    for file in files:
        (folder / file).touch()
    if model_type:
        config = shutil.copyfile(TOY / "config.json", folder / "config.json")
        edit_json(config, model_type=model_type, architectures=["SomeForCausalLM"])
    with pytest.raises(ovserve.ModelError, match=message):
        ovserve.Repository(tmp_path / "repo").resolve("org/m" if remote else str(folder))
    assert not list(tmp_path.glob("repo/*"))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8 that has no block scales"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization_config": {"bits": 4}, "quantization": {"bits": 4}}, "MLX"),
    ],
)
def test_a_quantisation_is_named(tmp_path, config, name):
    with pytest.raises(ovserve.ModelError, match=f"{name}.*; pull the model that it was made from"):
        ovserve.Repository(tmp_path / "repo").pull(str(copy_toy(tmp_path / "m", **config)))


@pytest.mark.parametrize("file", [SHARD, "tokenizer.json"])
def test_a_clone_without_its_large_files(tmp_path, file):
    (copy_toy(tmp_path / "m") / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with pytest.raises(ovserve.ModelError, match=f"{file} of .* is a Git LFS pointer.*git lfs pull"):
        ovserve.Repository(tmp_path / "repo").pull(str(tmp_path / "m"))


def test_a_single_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m.gguf", "sha256-ab"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    for source in ("m.gguf", "sha256-ab", "hf.co/org/m-GGUF:Q4_K_M", "org/m-GGUF/m.gguf"):
        with pytest.raises(ovserve.ModelError, match="is in GGUF"):
            ovserve.Repository(tmp_path / "repo").resolve(source)
    assert "is in GGUF" in problems_in(tmp_path / "m.gguf", expected=True)[0]
    with pytest.raises(ovserve.ModelError, match="name the folder"):
        ovserve.Repository(tmp_path / "repo").resolve(str(TOY / SHARD))
