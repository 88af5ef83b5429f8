import pytest

import ovserve
from tests.support.hub import COMMIT, Hub, run_cli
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
    [("org/gated", "is gated"), ("org/absent", "doesn't offer it"), ("org/cut", "truncated"), ("org/odd", "supported")],
)
def test_a_refused_pull_says_why_and_leaves_nothing(hub, tmp_path, name, message):
    hub.folders["org/odd"] = copy_toy(tmp_path / "odd", model_type="mamba")
    hub.folders["org/cut"] = copy_toy(tmp_path / "cut")
    (tmp_path / "cut" / SHARD).write_bytes((TOY / SHARD).read_bytes()[:-9])
    done = run_cli("pull", name, "--repo", tmp_path / "repo", env=hub.environment)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True), done.stderr
    assert not list((tmp_path / "repo").iterdir())
    assert name == "org/cut" or not hub.weight_bytes_sent
