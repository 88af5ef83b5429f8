"""A damaged file never answers."""

import hashlib
import os
import shutil

import numpy as np
import openai
import pytest

import ovserve
from ovserve.backends.opening import open_backend
from ovserve.cli.main import main
from ovserve.converters.source import FolderSource
from ovserve.errors import DamagedError
from ovserve.graphs.kernels import rowwise
from ovserve.repository import checksums
from ovserve.repository.derived import derived
from ovserve.repository.verification import verify
from ovserve.settings import Settings
from tests.support.cluster import cluster
from tests.support.damage import add, mend, overwrite, publish, zero_half
from tests.support.images import image_part
from tests.support.models import unpack, user
from tests.support.server import eventually, served


@pytest.fixture
def folder(tmp_path, toy):
    return publish(toy, tmp_path / "m/1")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    for module in ("checksums", "derived"):
        monkeypatch.setattr(f"ovserve.repository.{module}.user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


def test_every_file_is_verified(folder, toy):
    for name in toy.manifest.files:
        good = zero_half(folder / name)
        if (folder / name).read_bytes() != good:
            with pytest.raises(DamagedError, match=f"{name} is corrupt"):
                ovserve.LLM(folder)
            overwrite(folder / name, good)


@pytest.mark.parametrize("command", [["run", "Hi"], ["check"]])
def test_commands_refuse_it(folder, capsys, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)  # pytest's can't be read
    zero_half(folder / "layers_000.bin")
    assert main([command[0], str(folder), *command[1:]]) == 1
    assert capsys.readouterr() == (
        "",
        f"ovserve: {folder / 'layers_000.bin'} is corrupt; copy or pull the model again.\n",
    )


def test_a_file_is_hashed_once_and_again_when_it_changes(folder, toy, own_cache, monkeypatch):
    hashed, digest, version = [], hashlib.file_digest, ovserve.Repository().resolve(str(folder))
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: hashed.append(1) or digest(*arguments))

    def hashed_by_a_new_process():
        checksums._passed.clear()
        hashed.clear()
        verify(version)
        verify(version)
        return len(hashed)

    before = sorted(folder.parent.rglob("*"))
    assert [hashed_by_a_new_process() for _ in range(2)] == [len(toy.manifest.files), 0]
    overwrite(folder / "head.bin", (folder / "head.bin").read_bytes())
    assert hashed_by_a_new_process() == 1
    shutil.rmtree(own_cache)
    own_cache.touch()  # so nothing can be kept there
    assert hashed_by_a_new_process() == len(toy.manifest.files)
    assert sorted(folder.parent.rglob("*")) == before


@pytest.mark.parametrize("damage", [zero_half, lambda path: os.truncate(path, 0)])
def test_a_loaded_model_stops_answering(folder, damage):
    with ovserve.LLM(folder, device="CPU") as llm:
        damage(folder / "embeddings.bin")
        for _ in range(2):
            with pytest.raises(ovserve.EngineError, match=r"embeddings\.bin was damaged"):
                llm.chat("What is 2 + 2?")


def test_no_token_comes_of_a_step_that_read_damage(folder):
    with ovserve.LLM(folder, device="CPU", speculation=False) as llm:
        engine, steps = llm._model.engine, iter(range(100))
        embed = engine._embed

        def damaging(*arguments):
            if next(steps) == 3:
                zero_half(folder / "embeddings.bin")
            return embed(*arguments)

        engine._embed, deltas = damaging, []
        with pytest.raises(ovserve.EngineError, match="damaged"):
            for delta in llm.stream_completion([5], max_tokens=9, ignore_eos=True):
                deltas.append(delta)
        assert len(deltas) == 3


def test_what_leaves_a_loaded_files_bytes_alone_is_harmless(folder):
    with ovserve.LLM(folder, device="CPU") as llm:
        (folder / "head.bin").touch()
        (folder / "embeddings.bin").chmod(0o400)
        (folder / "other").write_bytes(b"junk")
        (folder / "other").replace(folder / "layers_000.bin")
        assert llm.chat("What is 2 + 2?", temperature=0).text == "The sum is 4."
        shutil.rmtree(folder)
        assert llm.chat("What is 2 + 2?", temperature=0).text == "The sum is 4."


def test_a_tower_that_was_replaced_before_its_first_use_is_refused(tmp_path, qwen_toys):
    folder = publish(qwen_toys.find("dense"), tmp_path / "1")
    with ovserve.LLM(folder, device="CPU") as llm:
        zero_half(other := shutil.copy(folder / "vision.bin", tmp_path / "other"))
        other.replace(folder / "vision.bin")
        with pytest.raises(ovserve.EngineError, match="corrupt"):
            llm.chat(user([image_part(colors=["red"])]), max_tokens=1)


def test_a_server_is_not_ready_until_the_file_is_mended(folder):
    with served(folder.parent, "--device", "CPU", "--poll-interval", 0.1) as server:
        good = zero_half(folder / "layers_000.bin")
        eventually(lambda: "m@1 can't be loaded" in server.log)
        assert server.fetch("/v2/models/m/ready")[0] == 503
        with pytest.raises(openai.InternalServerError, match="the log says why"):
            add(server)
        mend(server, folder / "layers_000.bin", good)
        assert add(server) == "m@1"


@pytest.mark.slow
def test_a_cluster_is_not_ready_until_the_file_is_mended(folder, tmp_path):
    role = {"cpus": 1, "threads": 1, "memory_limit": "1GiB"}
    fields = {"model": "m", "topology": "E/PD", "encode": role, "combined": role}
    with cluster(tmp_path / "cluster.toml", tmp_path, **fields) as server:
        good = zero_half(folder / "embeddings.bin")
        with pytest.raises(openai.InternalServerError):
            add(server)
        eventually(lambda: "DamagedError" in server.log)
        mend(server, folder / "embeddings.bin", good)
        assert add(server) == "m@1"


@pytest.mark.parametrize(
    "damage", [zero_half, os.remove, lambda path: (path.parents[1] / checksums.CHECKSUMS).unlink()]
)
def test_a_damaged_derived_folder_is_made_again(tmp_path, own_cache, damage):
    def make(folder):
        made.append(folder)
        (folder / "inner").mkdir()
        (folder / "inner/weights.bin").write_bytes(b"weights")

    made, source = [], FolderSource(tmp_path)
    path = derived(source, "test", make) / "inner/weights.bin"
    assert (derived(source, "test", make), len(made)) == (path.parents[1], 1)
    damage(path)
    derived(source, "test", make)
    assert (path.read_bytes(), len(made)) == (b"weights", 2)


def test_an_export_with_a_hole_is_refused(tmp_path):
    version = ovserve.Repository().resolve(str(folder := unpack("qwen2", tmp_path / "export")))
    verify(version)
    zero_half(folder / "openvino_model.bin")
    with pytest.raises(DamagedError, match="zeros in place of weights"):
        open_backend(version, Settings("CPU"))


@pytest.mark.slow
def test_openvino_genai_answers_from_its_own_copy(tmp_path, own_cache):
    with ovserve.LLM(unpack("dense-awq", tmp_path / "export"), device="CPU", engine="genai") as llm:
        (weights,) = own_cache.rglob("openvino_model.bin")
        overwrite(weights, bytes(weights.stat().st_size))
        assert llm.chat("What is 2 + 2?", temperature=0).text == "The sum is 4."


def test_an_export_that_was_pulled_has_checksums(tmp_path):
    version = ovserve.Repository(tmp_path / "repo").pull(str(unpack("qwen2", tmp_path / "export")), engine="genai")
    verify(version)
    overwrite(version.folder / "openvino_model.bin", b"a few bytes")
    with pytest.raises(DamagedError, match="is corrupt"):
        verify(version)


def test_damaged_kernels_are_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr("ovserve.graphs.kernels.code_cache._folder", lambda: tmp_path)

    def compiled():
        function, row = rowwise.clear.__wrapped__(), np.ones(4, np.float32)
        function.ctypes(0, 1, None, row.ctypes.data_as(function.ctypes.argtypes[3]), 4)
        assert not row.any()
        return not function.cache_hits

    assert [compiled(), compiled()] == [True, False]
    (path,) = tmp_path.iterdir()
    for damage in (zero_half, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 100)):
        damage(path)
        assert [compiled(), compiled()] == [True, False]
