"""A damaged file never answers."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import pytest

import ovserve
from ovserve.backends.opening import open_backend
from ovserve.cli.main import main
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.converters.source import FolderSource
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import DamagedError
from ovserve.graphs.kernels import rowwise
from ovserve.repository import checksums
from ovserve.repository.derived import derived
from ovserve.repository.gpu_files import gpu_folder
from ovserve.repository.layouts import model_files
from ovserve.repository.verification import verify
from tests.engine.test_image_encoder import blank_image
from tests.support.classic import write_scaler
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
    for module in ("repository.checksums", "repository.derived", "repository.gpu_files"):
        monkeypatch.setattr(f"ovserve.{module}.user_cache_path", lambda _: tmp_path / "cache")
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
    monkeypatch.setattr(checksums, "time", SimpleNamespace(time=lambda: time.time() + 25 * 3600))
    checksums._passed.clear()
    assert hashed_by_a_new_process() == len(toy.manifest.files)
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


@pytest.mark.parametrize("mended", [False, True])
def test_a_file_that_is_truncated_in_mid_step_gives_an_error_and_no_signal(folder, mended):
    with ovserve.LLM(folder, device="CPU") as llm:
        engine, good = llm._model.engine, (path := folder / "embeddings.bin").read_bytes()
        embed = engine._embed

        def truncating(*arguments):
            os.truncate(path, 0)
            embedded = embed(*arguments)
            if mended:  # as by `cp`, before anything has looked
                path.write_bytes(good)
            return embedded

        engine._embed = truncating
        with pytest.raises(ovserve.EngineError, match=r"embeddings\.bin was damaged"):
            llm.chat("What is 2 + 2?")


def test_so_do_experts_under_the_kernels_threads_and_the_tower(tmp_path, qwen_toys):
    folder = publish(qwen_toys.find("moe"), tmp_path / "1")
    with ovserve.LLM(folder, device="CPU", threads=2) as llm:
        runner = llm._model.engine._runner
        forward = runner.forward
        runner.forward = lambda *arguments: os.truncate(folder / "layers_000.bin", 0) or forward(*arguments)
        with pytest.raises(ovserve.EngineError, match=r"layers_000\.bin was damaged"):
            llm.chat("What is 2 + 2?")
    stored = StoredModel(folder := publish(qwen_toys.find("dense"), tmp_path / "2"))
    (encoder := ImageEncoder(stored, EngineConfig())).load()
    os.truncate(folder / "vision.bin", 0)
    with pytest.raises(ovserve.EngineError, match=r"vision\.bin was damaged"):
        encoder.encode(blank_image(4)).result()


@pytest.mark.skipif(sys.platform != "linux", reason="only there is SIGBUS handled")
def test_a_fault_in_anothers_mapping_still_ends_the_process(tmp_path):
    program = """
import mmap, os, pathlib
from ovserve.system.mapped_file import MappedFile
for name in "ab":
    pathlib.Path(name).write_bytes(b"x" * 9000)
ours, theirs = MappedFile.open(pathlib.Path("a")), mmap.mmap(os.open("b", os.O_RDWR), 0)
os.truncate("a", 0), os.truncate("b", 0)
print(ours[8000], flush=True)
print(theirs[8000])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGBUS, b"0\n")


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
        open_backend(version, ModelConfig.of(device="CPU"))


@pytest.mark.parametrize("kind", ["export", "classic"])
def test_a_model_from_elsewhere_is_held_to_its_first_load(tmp_path, kind):
    unpack("qwen2", tmp_path / "m") if kind == "export" else write_scaler(tmp_path / "m", 2)
    version = ovserve.Repository().resolve(str(tmp_path / "m"))
    weights = (graph := model_files(version.files)[0]).with_suffix(".bin")
    good = weights.read_bytes()
    for copied in (good[:-1], good):
        weights.write_bytes(copied)
        verify(version)
    for damage in (overwrite, Path.write_bytes):  # with its old time, and with a new one
        damage(weights, other := bytes([good[0] ^ 1]) + good[1:])
        with pytest.raises(DamagedError, match=f"taken for corrupt.*touch {graph.name}"):
            verify(version)
        overwrite(weights, good)
        verify(version)
    weights.write_bytes(other)
    os.utime(graph, (1, 1))  # its owner has saved it again
    verify(version)
    weights.with_name("new").write_bytes(good)
    weights.with_name("new").replace(weights)  # or has put other weights in their place
    verify(version)


def test_a_file_in_the_hubs_cache_is_held_to_its_name(tmp_path):
    write_scaler(tmp_path / "m", 2)
    (weights,) = (tmp_path / "m").rglob("*.bin")
    weights.symlink_to(weights.rename(tmp_path / hashlib.sha256(b"what the hub has").hexdigest()))
    with pytest.raises(DamagedError, match="download it again"):
        verify(ovserve.Repository().resolve(str(tmp_path / "m")))


def test_removing_an_export_leaves_nothing_of_it_in_the_cache(tmp_path, own_cache):
    unpack("qwen2", tmp_path / "repo/m")
    backend = open_backend(
        (repository := ovserve.Repository(tmp_path / "repo")).find("m"), ModelConfig.of(device="CPU")
    )
    (stages := gpu_folder(backend.stored.manifest.digest)).mkdir(parents=True)
    (stages / "stage.blob").touch()
    del backend
    repository.remove("m")
    assert not [path for path in own_cache.rglob("*") if path.is_file()]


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
