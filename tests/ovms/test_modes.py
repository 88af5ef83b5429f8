"""The modes that prepare a repository: --pull, --add_to_config, --remove_from_config and --configure."""

import json
import shutil

import pytest

import ovserve
from ovserve.catalog.entries import VersionPolicy
from ovserve.catalog.scanning import scan_entry
from ovserve.cli import ovms
from ovserve.cli.main import main
from tests.support.ovms import LLM_GRAPH


@pytest.fixture
def root(tmp_path, toy, monkeypatch):
    shutil.copytree(toy.folder, tmp_path / "models/org/toy/1")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "models"


@pytest.fixture
def offered(monkeypatch):
    """What a server would load, by name."""

    async def serve(host, *_, **__):
        found.update({entry.name: scan_entry(entry) for entry in host()})

    def read(line):
        found.clear()
        run(f"{line} --rest_port 1")
        assert not [problem for scanned in found.values() for problem in scanned.problems]
        return {name: scanned.candidates[-1] for name, scanned in found.items()} | {"scans": dict(found)}

    found = {}
    monkeypatch.setattr(ovms, "ModelHost", lambda catalog, _: catalog)
    monkeypatch.setattr(ovms, "serve_forever", serve)
    return read


def run(line, status=0):
    assert main(line.split()) == status


def test_a_model_is_served_under_the_name_of_its_pull(root, offered, toy):
    run("--pull --source_model org/toy --model_repository_path models --model_name n")
    shutil.copytree(toy.folder, root / "org/toy/2")
    served = offered("--model_repository_path models --model_name n --target_device AUTO:GPU,CPU")["n"]
    assert (served.version.folder.resolve(), served.config.generation.device) == (root / "org/toy/2", "AUTO:GPU,CPU")
    assert offered("--model_repository_path models --model_name org/toy")["org/toy"].number == 2
    run("--add_to_config --model_repository_path models --model_name n")
    assert offered("--config_path models/config.json")["n"].number == 2


@pytest.mark.parametrize(
    "line",
    [
        "--add_to_config --config_path models/config.json --model_path org/toy",
        "--add_to_config --config_path models/config.json --model_path models/org/toy",
        "--add_to_config --config_path models/config.json --model_repository_path models",
        "--add_to_config models --model_path org/toy",
        "--add_to_config",
    ],
)
def test_a_model_is_added_as_ovms_documents(root, offered, monkeypatch, line):
    monkeypatch.setenv("OVMS_MODEL_REPOSITORY_PATH", str(root))
    run(f"{line} --model_name org/toy")
    assert offered("")["org/toy"].version.folder == root / "org/toy/1"
    run("--remove_from_config --model_name org/toy")
    assert offered("") == {"scans": {}}


def test_an_edit_keeps_the_rest_and_a_refused_one_changes_nothing(root, offered, capsys):
    other = {"mediapipe_config_list": [{"name": "é", "base_path": "org/toy"}], "monitoring": {}}
    (config := root / "config.json").write_text(json.dumps(other), encoding="utf-8-sig")
    add = "--add_to_config --config_path models/config.json --model_path org/toy --model_name"
    run(f'{add} a --nireq 2 --target_device GPU --model_version_policy {{"all":{{}}}}')
    entry = {
        "name": "a",
        "base_path": "org/toy",
        "model_version_policy": {"all": {}},
        "target_device": "GPU",
        "nireq": 2,
    }
    assert json.loads(written := config.read_bytes()) == other | {"model_config_list": [{"config": entry}]}
    assert offered("--config_path models/config.json")["scans"]["a"].entry.policy == VersionPolicy()
    for line, message in (
        (f"{add} é", "already"),
        (f"{add} b --nireq many", "'many' for `nireq`"),
        ("--remove_from_config --config_path models --model_name b", "no model named 'b'"),
        ("--add_to_config --config_path models/org/toy/1 --model_name b", "a model's own config"),
        ("--add_to_config --model_name b", "Give --model_name, and --config_path"),
    ):
        run(line, 1)
        assert (message in capsys.readouterr().err, config.read_bytes()) == (True, written)
    assert sorted(path.name for path in root.iterdir()) == ["config.json", "org"]


def test_configure_replaces_a_graphs_options_and_keeps_the_original(root):
    (root / "pointer").mkdir()
    (root / "pointer/graph.pbtxt").write_text(original := LLM_GRAPH.replace('"./"', '"../org/toy/1"'))
    for name in ("org/toy", "pointer", "pointer"):
        run(f"--configure --model_path models/{name} --target_device GPU --cache_size 5 --cache_dir .ov_cache")
        version = ovserve.Repository(root).find(name)
        assert (version.kind, version.settings["device"], version.settings["cache_limit"]) == (
            "converted",
            "GPU",
            5 << 30,
        )
    assert (root / "pointer/graph.pbtxt.old").read_text() == original
    run("--configure --model_path models/absent", 1)
