import os
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import ovserve
from ovserve.repository.gpu_files import gpu_folder
from tests.support.clock import Clock
from tests.support.hub import command, run_cli
from tests.support.models import TOY, copy_toy, edit_json


@pytest.fixture
def stocked(tmp_path, toy):
    for folder in ("toy/1", "toy/2", "toy/10", "org/toy/1", "toy/3.tmp", "toy/007", ".hidden/1"):
        shutil.copytree(toy.folder, tmp_path / folder)
    (tmp_path / "toy/11").mkdir()
    return ovserve.Repository(tmp_path)


def test_versions_are_whole_numbered_folders(stocked):
    assert list(map(str, stocked.versions())) == ["org/toy@1", "toy@1", "toy@2", "toy@10"]
    assert (stocked.find("toy").number, stocked.find("toy@2").number) == (10, 2)
    with pytest.raises(ovserve.ModelError, match="no version 3; it has 1, 2, 10"):
        stocked.find("toy@3")


def test_removing_takes_only_versions(stocked):
    assert list(map(str, stocked.remove("toy@2"))) == ["toy@2"]
    assert list(map(str, stocked.remove("toy") + stocked.remove("org/toy"))) == ["toy@1", "toy@10", "org/toy@1"]
    assert sorted(path.name for path in stocked.root.glob("*/*")) == ["007", "1", "11", "3.tmp"]


def test_compiled_stages_go_with_the_last_copy_of_their_model(stocked, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("ovserve.repository.gpu_files.user_cache_path", lambda _: tmp_path / ".cache")
    (stages := gpu_folder(toy.manifest.digest)).mkdir(parents=True)
    for name, kept in (("toy", True), ("org/toy", False)):
        stocked.remove(name)
        assert stages.exists() == kept


def hold(monkeypatch, method, name, times):
    """As Windows answers while another program has a file open."""
    real, left = getattr(Path, method), iter(range(times))

    def held(path, *arguments, **options):
        if path.match(name) and next(left, None) is not None:
            error = PermissionError(13, "Sharing violation", str(path))
            error.winerror = 32
            raise error
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, method, held)
    monkeypatch.setattr("ovserve.system.held_files.time", Clock())
    return left


@pytest.mark.parametrize(("method", "name"), [("replace", "10/head.bin"), ("rename", "toy/10")])
def test_removing_what_is_in_use_deletes_nothing_but_outwaits_a_scanner(stocked, monkeypatch, method, name):
    before = set(stocked.root.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(ovserve.ModelError, match="nothing was deleted: it is in use"):
        hold(patch, method, name, 10**6)
        stocked.remove("org/toy", "toy")
    assert set(stocked.root.rglob("*")) == before
    hold(monkeypatch, method, name, 20)
    assert len(stocked.remove("org/toy", "toy", "toy@2")) == 4
    assert not [*stocked.versions(), *stocked.root.rglob(".rm-*")]


def test_a_pull_outwaits_a_scanner(tmp_path, monkeypatch):
    held = [("replace", "draft.xml"), ("rename", ".pull-*"), ("unlink", "*.npy"), ("open", "head.bin")]
    refusals = [hold(monkeypatch, *pair, 20) for pair in held]
    assert ovserve.Repository(tmp_path).pull(str(TOY)).number == 1
    assert not any(map(list, refusals))


def test_a_name_is_found_on_a_disk_that_ignores_case(stocked, monkeypatch):
    with pytest.raises(ovserve.ModelError, match="no model named"):
        stocked.find("ORG/Toy")
    real = Path.is_dir
    monkeypatch.setattr(Path, "is_dir", lambda path: real(path) or real(path.with_name(path.name.lower())))
    assert (found := stocked.find("ORG/Toy")).folder == stocked.root / "org/toy/1" and found.name == "ORG/Toy"
    assert list(map(str, stocked.remove("ORG/Toy"))) == ["org/toy@1"]


@pytest.mark.parametrize("name", ["..", "../x", "/x", "a/b/c", "a/2", "a@1", ".pull", "a b"])
def test_a_name_cant_leave_the_repository_or_look_like_a_version(tmp_path, name):
    with pytest.raises(ovserve.ModelError, match="can't be a model's name"):
        ovserve.Repository(tmp_path).pull(str(TOY), name)


def test_a_folder_is_pulled_again_only_when_it_changes(tmp_path):
    repository, source = ovserve.Repository(tmp_path / "repo"), copy_toy(tmp_path / "toy")
    first = repository.resolve(str(source))
    assert repository.resolve(str(source)) == repository.resolve(str(first.folder)) == first
    edit_json(source / "generation_config.json", temperature=0.5)
    assert repository.resolve(str(source)).manifest.sampling["temperature"] == 0.5


@pytest.mark.slow
def test_pulls_at_once_get_a_version_each(tmp_path):
    sources = [TOY, TOY, copy_toy(tmp_path / "copy")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: run_cli("pull", source, "--name", "m", "--repo", tmp_path / "repo"), sources))
    assert sorted(path.name for path in (tmp_path / "repo").glob("*/*")) == ["1", "2", "3"]


def test_a_killed_pull_shows_no_version_and_the_next_finishes_it(tmp_path):
    with subprocess.Popen(command("pull", TOY, "--repo", tmp_path)) as process:
        while process.poll() is None and not any(tmp_path.rglob("embeddings.bin")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    repository = ovserve.Repository(tmp_path)
    assert not repository.versions()
    assert repository.pull(str(TOY)).number == 1
    assert [path.name for path in tmp_path.iterdir()] == ["toy"]


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ovserve.ModelError, match=r"needs 3\d MiB of disk space, and 1 KiB is free"):
        ovserve.Repository(tmp_path).pull(str(TOY))
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_midway_leaves_nothing(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))

    done = run_cli("pull", TOY, "--repo", tmp_path, preexec_fn=limit_files)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert not list(tmp_path.iterdir())


def test_a_damaged_or_newer_model_is_refused(stocked):
    (stocked.root / "toy/1/head.bin").write_bytes(b"short")
    edit_json(stocked.root / "toy/2/manifest.json", format=99, files="another shape")
    for reference, message in (("toy@1", "head.bin is missing, truncated or edited"), ("toy@2", "format 99")):
        with pytest.raises(ovserve.ModelError, match=message):
            ovserve.LLM(reference, stocked.root)


def test_a_pull_abandoned_for_a_week_is_cleared(tmp_path):
    for name, days in ((".pull-old", 8), (".pull-recent", 1)):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, time.time() - days * 24 * 3600))
    ovserve.Repository(tmp_path).pull(str(TOY))
    assert sorted(path.name for path in tmp_path.iterdir()) == [".pull-recent", "toy"]
