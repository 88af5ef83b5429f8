import asyncio
import sys
from pathlib import Path

import openai
import pytest

from ovserve.backends.native import NativeBackend
from ovserve.errors import ModelError
from ovserve.settings import Settings
from ovserve.worker import client as worker_client
from ovserve.worker.client import ProcessWorker
from ovserve.worker.watchdog import held_memory
from tests.support.models import user
from tests.support.server import served

# As a driver that expands the weights would, though it stops at 1 GiB.
GREEDY = "import time; held = [bytearray(b'x' * (8 << 20)) for _ in range(128) if not time.sleep(0.01)]"


def load(version, limit=8 << 30, hang_seconds=120, *, opened=True):
    """Gives the fields of the loaded worker's /proc/PID/status."""

    async def run():
        worker = await ProcessWorker.start(hang_seconds)
        try:
            if opened:
                await worker.open(version, Settings("CPU"), limit)
            await worker.load(limit, limit)
            return Path(f"/proc/{worker.process.pid}/status").read_text().split()
        finally:
            worker.close()
            await worker.ended

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (GREEDY, r"stopped at [34]\d\d MiB, over the limit of 300 MiB"),
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9 while loading"),
        ("import time; time.sleep(60)", "did no work for 2 s"),
    ],
)
def test_a_load_that_goes_wrong_is_an_error(toy, monkeypatch, program, message):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-c", program])
    with pytest.raises(ModelError, match=message):
        load(toy, 300 << 20, 2, opened=False)


def test_the_watchdog_ends_a_load_when_the_machine_runs_out(toy, monkeypatch):
    monkeypatch.setattr("ovserve.worker.watchdog.available_memory", lambda: 50 << 20)
    with pytest.raises(ModelError, match="only 50 MiB of memory left"):
        load(toy)


def test_a_drivers_buffers_in_ram_count(tmp_path):
    (tmp_path / "7/fdinfo").mkdir(parents=True)
    (tmp_path / "7/status").write_text("RssAnon:\t 100 kB\nRssFile:\t 9000 kB\nRssShmem:\t 20 kB\n")
    i915 = "drm-client-id:\t4\ndrm-total-system0:\t3 MiB\ndrm-total-local0:\t900 MiB\n"
    xe = "drm-client-id:\t5\ndrm-total-system:\t0\ndrm-total-gtt:\t8 KiB\ndrm-total-vram0:\t900 MiB\n"
    for number, text in enumerate(["pos:\t0\n", i915, i915, xe]):
        (tmp_path / f"7/fdinfo/{number}").write_text(text)
    assert held_memory(7, tmp_path) == (128 << 10) + (3 << 20)


def test_loading_stays_within_the_plan(smol_fp16):
    (ram,) = NativeBackend(smol_fp16.folder, Settings("CPU")).loader(8 << 30).planner.plan().memories
    load(smol_fp16)  # compiles the kernels
    status = load(smol_fp16)
    loaded, peak = (int(status[status.index(key) + 1]) << 10 for key in ("VmRSS:", "VmHWM:"))
    assert loaded == pytest.approx(ram.loaded, rel=0.15)
    assert peak < 1.1 * (loaded + ram.peak - ram.loaded)


def test_a_model_that_doesnt_fit_is_a_503_with_the_numbers(repository, toy):
    with served("--repo", repository.root, "--memory-limit", "190MiB") as client:
        with pytest.raises(openai.InternalServerError, match=r"needs \d+ MiB.*has 190 MiB") as caught:
            client.chat.completions.create(model="toy", messages=user("Hi"))
        assert caught.value.status_code == 503
