"""A user's day on Windows, from a folder whose name has spaces and accents."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes.wintypes import DWORD

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc as triton

import ovserve
from ovserve.graphs.kernels.memory import Cache, release
from ovserve.system.posix import ProcessGroup
from ovserve.worker.watchdog import held_memory
from tests.support.classic import factor, write_scaler
from tests.support.damage import add, mend, publish, zero_half
from tests.support.hub import command, run_cli
from tests.support.models import TOY, TOY_MOE, copy_toy
from tests.support.server import eventually, served

pytestmark = pytest.mark.windows
# The server gets a console of its own, so that its Ctrl-C spares pytest.
OPTIONS = {"encoding": "utf-8", "creationflags": subprocess.CREATE_NO_WINDOW}
SERVE = "--device", "CPU", "--poll-interval", 0.2, "--memory-limit", "2GiB"
CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.GenerateConsoleCtrlEvent(0, 0)
"""
# Wine can't press Ctrl-Break, so each process raises its signal when a file appears.
CTRL_BREAK = """
import os, signal, threading, time
def wait():
    while not os.path.exists(__file__ + ".pressed"):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGBREAK)
threading.Thread(target=wait, daemon=True).start()
"""
PARENT = """
import os, subprocess, sys
print(os.getpid(), flush=True)
sys.stdin.read()
subprocess.run([sys.executable, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(100)"])
"""
NO_RUNTIME = """
import ctypes, runpy
class Library(ctypes.WinDLL):
    def __init__(self, name, *arguments, **options):
        super().__init__(name.replace("msvcp140", "absent"), *arguments, **options)
ctypes.WinDLL = Library
runpy.run_module("ovserve", run_name="__main__")
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("pass") / "Mes modèles 模型").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(folder / "Données"))  # so the kernels are compiled too
        patch.setenv("OVSERVE_REPO", str(folder / "dépôt"))
        for name in ("PYTHONIOENCODING", "PYTHONUTF8"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture(scope="module")
def pulled(home):
    done = run_cli("pull", copy_toy(home / "jouet à tirer", TOY), "--name", "toy", encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert str(home / "dépôt") in done.stdout
    return ovserve.Repository().find("toy")


def add_over_grpc(server):
    text = triton.InferInput("text_input", [1], "BYTES")
    text.set_data_from_numpy(
        np.array(["<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n<think>\n"], object)
    )
    with triton.InferenceServerClient(server.grpc) as client:
        (reply,) = client.infer("m", [text], parameters={"temperature": 0}).as_numpy("text_output")
    assert reply.decode().endswith("The sum is 4.")


def workers(server):
    """The processes that hold models, and not the launchers that a venv puts before them."""
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error, OSError):  # it has ended
            found += [process] * ("ovserve.worker" in process.cmdline() and not process.children())
    return found


def test_run_reads_and_writes_pipes(pulled):
    line = command("run", "toy", "--device", "CPU", "--no-think", "--temperature", 0)
    done = subprocess.run(line, input="Count from 1 to 3\r\n".encode("utf-16"), capture_output=True, timeout=600)
    assert (done.stdout, done.stderr, done.returncode) == (b"1, 2, 3\r\n", b"", 0)

    with subprocess.Popen([*line, "Count from 1 to 3"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_piped_text_is_utf_8(home):
    echo = "from ovserve.system.streams import *; prepare_streams(); print(ascii(text := read_input()), text, end='')"
    assert subprocess.check_output([sys.executable, "-c", echo], input="é模".encode()) == r"'\xe9\u6a21' é模".encode()


def test_serving_with_a_swap_a_killed_worker_damage_and_rm(home, pulled):
    first = publish(pulled, home / "dépôt/m/1")
    with served("m", write_scaler(home / "échelle/other", 2), *SERVE, **OPTIONS) as server:
        assert (add(server), factor(server, "other")) == ("m@1", 2)
        add_over_grpc(server)
        assert 50 << 20 < server.metric("worker_memory_bytes", model="m") < 600 << 20

        files, refused = sorted(first.iterdir()), run_cli("rm", "m", encoding="utf-8")
        assert (refused.returncode, refused.stderr.count("\n"), sorted(first.iterdir())) == (1, 1, files)

        second = publish(pulled, home / "dépôt/m/2")
        eventually(lambda: add(server) == "m@2")
        eventually(lambda: len(workers(server)) == 2)
        assert run_cli("rm", "m@1").stdout == "Removed m@1\n"
        assert not first.exists()

        stream = server.endless("m")
        max(workers(server), key=psutil.Process.create_time).kill()
        with pytest.raises(openai.APIError, match="worker ended"):
            list(stream)
        eventually(lambda: "it starts again" in server.log and server.fetch("/health")[0] == 200)
        assert add(server) == "m@2"

        good = zero_half(second / "embeddings.bin")
        with pytest.raises(openai.APIError):
            add(server)
        eventually(lambda: "m@2 can't be loaded" in server.log)
        mend(server, second / "embeddings.bin", good)
        add_over_grpc(server)

        left, stream = workers(server), server.endless("m")
        subprocess.run([sys.executable, "-c", CTRL_C, str(server.process.pid)], capture_output=True, timeout=60)
        assert server.process.wait(60) == 130
        assert not psutil.wait_procs(left, 30)[1]
        assert "Traceback" not in server.log, server.log
    assert run_cli("rm", "m").stdout == "Removed m@2\n"
    assert [path.name for path in (home / "dépôt").iterdir()] == ["toy"]


def test_a_client_finds_a_name_in_any_case_and_deletes_it_while_it_is_loaded(home, pulled):
    folder = publish(pulled, home / "entier/Qwen/m/1")
    with served("--repo", home / "entier", *SERVE, **OPTIONS) as server:
        assert server.completions.create(model="qwen/m", prompt="a", max_tokens=1).usage.completion_tokens == 1
        assert server.fetch("/api/delete", {"model": "qwen/m"}, "DELETE")[0] == 200
        assert (folder.exists(), workers(server), server.states()) == (False, [], {})


def test_ctrl_break_drains(pulled, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CTRL_BREAK)
    with served("toy", *SERVE, env=os.environ | {"PYTHONPATH": str(tmp_path)}, **OPTIONS) as server:
        stream = server.endless("toy")
        (tmp_path / "sitecustomize.py.pressed").touch()
        eventually(lambda: server.fetch("/health")[0] == 503)
        assert len([next(stream) for _ in range(500)]) == 500
        assert server.metric("requests_running") == 1
        stream.close()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log, server.log


def test_a_frozen_worker_ends_with_its_server(home):
    with served(write_scaler(home / "seul/other", 2), *SERVE, **OPTIONS) as server:
        (worker,) = workers(server)
        worker.suspend()
        server.process.kill()
        worker.wait(30)


def test_ending_a_group_ends_what_its_process_has_started():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        group = ProcessGroup(int(process.stdout.readline()))
        process.stdin.close()
        child = psutil.Process(int(process.stdout.readline()))
        group.kill()
        child.wait(30)


def test_the_api_runs_experts_and_lets_go_of_its_files(home):
    repository = ovserve.Repository()
    version = repository.pull(str(copy_toy(home / "experts", TOY_MOE)), "moe")
    with ovserve.LLM("moe", device="CPU") as llm, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: llm.chat("What is 37 + 45?", temperature=0).text, range(8))
        assert set(replies) == {"The sum is 82."}
    repository.remove("moe")
    assert not version.folder.exists()


def committed(array):
    """The bytes of it that count against the system's limit."""
    region, address, total = (ctypes.c_size_t * 6)(), array.ctypes.data, 0  # MEMORY_BASIC_INFORMATION
    while address < array.ctypes.data + array.nbytes:
        assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.sizeof(region))
        total += region[3] * (DWORD(region[4]).value == 0x1000)
        address += region[3]
    return total


def test_a_cache_commits_only_the_entries_in_use():
    cache = Cache.reserve((64 << 10, 1 << 20), np.uint8)
    assert committed(cache) == 0
    cache[5] = 1
    cache.commit(np.array([5, 9, 9]))
    assert (committed(cache), cache[[5, 7]].sum(1).tolist()) == (2 << 20, [1 << 20, 0])
    release(cache, [5, 7])
    assert (committed(cache), cache[5].any()) == (1 << 20, False)


def test_a_models_caches_commit_as_they_fill(pulled):
    with ovserve.LLM("toy", device="CPU", memory_limit="2GiB") as llm:
        caches = [tensor.storage for tensor in llm._model.engine._runner.caches.values()]
        idle = sum(map(committed, caches))
        llm.complete(list(range(1000)), max_tokens=2)
        assert idle < sum(map(committed, caches)) < sum(cache.nbytes for cache in caches) / 20


def test_a_mapped_file_is_not_counted_as_held(home):
    (path := home / "large").write_bytes(bytes(size := 400 << 20))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
        assert not any(pages[:: mmap.PAGESIZE])
        assert 50 << 20 < held_memory(os.getpid()) < psutil.Process().memory_info().rss - size / 2
    path.unlink()


def test_a_missing_runtime_is_named(pulled):
    done = subprocess.run([sys.executable, "-c", NO_RUNTIME, "run", "toy", "Hi"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "Visual C++" in done.stderr) == (1, 1, True), done.stderr
