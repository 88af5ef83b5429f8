import sys
import time
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.placement.start import loader_for
from ovserve.settings import Settings
from ovserve.worker import client as worker_client
from ovserve.worker.client import WorkerEngine
from ovserve.worker.watchdog import held_memory
from tests.support.models import user
from tests.support.server import served

# As a driver that expands the weights would, though it stops at 1 GiB.
GREEDY = "import time; held = [bytearray(b'x' * (8 << 20)) for _ in range(128) if not time.sleep(0.01)]"


def test_the_watchdog_ends_a_load_that_passes_the_limit(toy, monkeypatch):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-c", GREEDY])
    with pytest.raises(ModelError, match=r"stopped at [34]\d\d MiB, over the limit of 300 MiB"):
        WorkerEngine(toy.folder, Settings(memory_limit=300 << 20))


def test_the_watchdog_ends_a_load_when_the_machine_runs_out(toy, monkeypatch):
    monkeypatch.setattr("ovserve.worker.watchdog.available_memory", lambda: 50 << 20)
    with pytest.raises(ModelError, match="only 50 MiB of memory left"):
        WorkerEngine(toy.folder, Settings())


def test_a_crash_while_loading_is_an_error(toy, monkeypatch):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])
    with pytest.raises(ModelError, match="ended by signal 9 while loading"):
        WorkerEngine(toy.folder, Settings())


def test_a_drivers_buffers_in_ram_count(tmp_path):
    (tmp_path / "7/fdinfo").mkdir(parents=True)
    (tmp_path / "7/status").write_text("RssAnon:\t 100 kB\nRssFile:\t 9000 kB\nRssShmem:\t 20 kB\n")
    i915 = "drm-client-id:\t4\ndrm-total-system0:\t3 MiB\ndrm-total-local0:\t900 MiB\n"
    xe = "drm-client-id:\t5\ndrm-total-system:\t0\ndrm-total-gtt:\t8 KiB\ndrm-total-vram0:\t900 MiB\n"
    for number, text in enumerate(["pos:\t0\n", i915, i915, xe]):
        (tmp_path / f"7/fdinfo/{number}").write_text(text)
    assert held_memory(7, tmp_path) == (128 << 10) + (3 << 20)


def test_loading_stays_within_the_plan(smol_fp16):
    (ram,) = loader_for(StoredModel(smol_fp16.folder), Settings("CPU")).planner.plan().memories
    WorkerEngine(smol_fp16.folder, Settings("CPU")).close()  # compiles the kernels
    engine = WorkerEngine(smol_fp16.folder, Settings("CPU"))
    process = psutil.Process(engine.process.pid)
    status = Path(f"/proc/{process.pid}/status").read_text().split()
    engine.close()
    loaded, peak = (int(status[status.index(key) + 1]) << 10 for key in ("VmRSS:", "VmHWM:"))
    assert loaded == pytest.approx(ram.loaded, rel=0.15)
    assert peak < 1.1 * (loaded + ram.peak - ram.loaded)


def test_a_dead_worker_fails_its_streams_and_is_replaced(repository, toy):
    with served("toy", "--repo", repository.root) as client:
        server = psutil.Process(client.process.pid)
        stream = client.chat.completions.create(
            model="toy", messages=user("Hi"), stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.children()[0].kill()
        with pytest.raises(openai.APIError, match="worker ended"):
            list(stream)
        reply = client.chat.completions.create(model="toy", messages=user("What is 2 + 2?"), temperature=0)
        assert reply.choices[0].message.content == "The sum is 4."

        (worker,) = server.children()
        server.kill()
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)


def test_a_model_that_doesnt_fit_is_a_503_with_the_numbers(repository, toy):
    with served("--repo", repository.root, "--memory-limit", "190MiB") as client:
        with pytest.raises(openai.InternalServerError, match=r"needs \d+ MiB.*has 190 MiB") as caught:
            client.chat.completions.create(model="toy", messages=user("Hi"))
        assert caught.value.status_code == 503
