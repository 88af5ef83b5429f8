"""Models as people name them and keep them."""

import os
import shutil
import subprocess

import pytest

import ovserve
from ovserve.converters.addresses import split_address
from tests.support.hub import command
from tests.support.models import TOY


@pytest.mark.parametrize(
    "pasted",
    [
        "https://huggingface.co/Qwen/Qwen3.5-4B",
        "https://huggingface.co/Qwen/Qwen3.5-4B/tree/main",
        "https://huggingface.co/Qwen/Qwen3.5-4B/blob/main/config.json?download=true",
        "https://huggingface.co/Qwen/Qwen3.5-4B/#usage",
        "hf.co/Qwen/Qwen3.5-4B",
        "hf://Qwen/Qwen3.5-4B ",
    ],
)
def test_an_address_on_the_hub_is_its_id(tmp_path, toy, pasted):
    shutil.copytree(toy.folder, tmp_path / "Qwen/Qwen3.5-4B/1")
    assert split_address(pasted) == ("Qwen/Qwen3.5-4B", None)
    assert str(ovserve.Repository(tmp_path).resolve(pasted)) == "Qwen/Qwen3.5-4B@1"


def test_other_addresses_say_what_is_wrong(tmp_path):
    with pytest.raises(ovserve.ModelError, match="neither a folder nor a Hugging Face id"):
        ovserve.Repository(tmp_path).resolve("https://models.example/Qwen/Qwen3.5-4B")
    with pytest.raises(ovserve.ModelError, match="not by the revision 'fp8'"):
        ovserve.Repository(tmp_path).remove("https://huggingface.co/Qwen/Qwen3.5-4B/tree/fp8")


def test_a_model_in_the_hubs_cache_is_pulled_through_its_links_under_its_id(tmp_path):
    home = tmp_path / "hub/models--org--toy"
    shutil.copytree(TOY, home / "blobs")
    for folder in ("snapshots/c0ffee", "refs"):
        (home / folder).mkdir(parents=True)
    (home / "refs/main").write_text("c0ffee")
    for blob in (home / "blobs").iterdir():
        (home / "snapshots/c0ffee" / blob.name).symlink_to(f"../../blobs/{blob.name}")
    repository = ovserve.Repository(tmp_path / "repo")
    assert [str(repository.resolve(str(path))) for path in (home, home / "snapshots/c0ffee")] == ["org/toy@1"] * 2


def test_a_read_only_repository_and_home_run_and_refuse_a_pull(tmp_path, toy):
    shutil.copytree(toy.folder, (locked := tmp_path / "mes modèles") / "toy/1")
    subprocess.run(["chmod", "-R", "a-w", locked], check=True)
    # root may write anywhere, unless it gives that up.
    limited = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    variables = os.environ | {"OVSERVE_REPO": str(locked), "XDG_CACHE_HOME": str(locked / "cache")}

    def run(*line):
        return subprocess.run([*limited, *command(*line)], env=variables, capture_output=True, text=True, timeout=300)

    assert run("run", "toy", "What is 2 + 2?", "--temperature", 0, "--device", "cpu").stdout == "The sum is 4.\n"
    for done in (run("pull", TOY), run("rm", "toy")):
        assert (done.returncode, done.stderr.count("\n"), "Permission denied" in done.stderr) == (1, 1, True)
