import subprocess

import pytest

import ovserve
from tests.support.hub import COMMIT, Hub, command, run_cli
from tests.support.models import TOY, copy_toy

SHARD = "model.safetensors-00001-of-00001.safetensors"


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path / "home")
    server.folders["org/toy"] = TOY
    yield server
    server.close()


def test_a_pull_by_id_records_its_source_and_keeps_no_download(hub, tmp_path, toy):
    done = run_cli("pull", "org/toy", "--repo", tmp_path / "repo", env=hub.environment)
    assert "Pulled org/toy@1" in done.stdout
    manifest = ovserve.Repository(tmp_path / "repo").find("org/toy").manifest
    assert (manifest.source, manifest.revision) == ("org/toy", COMMIT)
    assert manifest.files["layers_000.bin"] == toy.manifest.files["layers_000.bin"]
    assert [path.name for path in (tmp_path / "repo").iterdir()] == ["org"]
    assert not any("torch" in headers["User-Agent"] for _, _, headers in hub.requests)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "is gated"),
        ("org/absent", "doesn't offer it"),
        ("org/cut", "truncated"),
        ("org/odd", "not for text generation"),
    ],
)
def test_a_refused_pull_says_why_and_leaves_nothing(hub, tmp_path, name, message):
    hub.folders["org/odd"] = copy_toy(tmp_path / "odd", model_type="mamba")
    hub.folders["org/cut"] = copy_toy(tmp_path / "cut")
    (tmp_path / "cut" / SHARD).write_bytes((TOY / SHARD).read_bytes()[:-9])
    done = run_cli("pull", name, "--repo", tmp_path / "repo", env=hub.environment)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True), done.stderr
    assert not list(tmp_path.glob("repo/*"))
    assert name == "org/cut" or not hub.weight_bytes_sent


@pytest.mark.parametrize("ending", ["kill", pytest.param("outage", marks=pytest.mark.slow)])
def test_an_interrupted_pull_resumes_at_its_stage(hub, tmp_path, toy, ending):
    pull = ["pull", "org/toy", "--repo", tmp_path / "repo"]
    hub.stall_after = 4_500_000  # within the second stage of layers
    with subprocess.Popen(command(*pull), env=hub.environment, stderr=subprocess.PIPE, text=True) as process:
        assert hub.stalled.wait(120)
        if ending == "kill":
            process.kill()
        hub.released.set()
        assert ending != "outage" or "pull again to resume" in process.stderr.read()
    repository = ovserve.Repository(tmp_path / "repo")
    assert not repository.versions()

    hub.stall_after, hub.weight_bytes_sent = None, 0
    assert run_cli(*pull, env=hub.environment).returncode == 0
    assert 3_000_000 < hub.weight_bytes_sent < 8_000_000  # of 9.7 million
    files = repository.find("org/toy").manifest.files
    assert {name: files[name] for name in files if name.endswith(".bin")} == {
        name: file for name, file in toy.manifest.files.items() if name.endswith(".bin")
    }
    assert [path.name for path in repository.root.iterdir()] == ["org"]


def test_the_token_goes_to_the_hub_but_not_to_where_it_redirects(hub, tmp_path):
    hub.redirect = storage = Hub(tmp_path / "storage")
    storage.folders = hub.folders
    done = run_cli("pull", "org/toy", "--repo", tmp_path / "repo", env=hub.environment | {"HF_TOKEN": "hf_made_up"})
    storage.close()
    assert done.returncode == 0
    assert {headers["Authorization"] for _, _, headers in hub.requests} == {"Bearer hf_made_up"}
    assert {headers["Authorization"] for _, _, headers in storage.requests} == {None}
    assert len(hub.requests) < 30 < 100 < len(storage.requests)


def test_a_plan_by_id_fetches_the_config_alone(hub, tmp_path):
    done = run_cli("plan", "org/toy", "--repo", tmp_path / "repo", "--profile", "arc-b580", env=hub.environment)
    assert "layers_004  full_attention + linear_attention  GPU" in done.stdout
    assert {file for _, file, _ in hub.requests} == {"config.json"}
