import asyncio
import os
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from ovserve.backends.native import NativeBackend
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.errors import ModelError
from ovserve.worker import client as worker_client
from ovserve.worker.client import ProcessWorker
from ovserve.worker.watchdog import held_memory
from tests.support.models import user
from tests.support.server import eventually, has_ended, served

# As a driver that expands the weights would, though it stops at 1 GiB.
GREEDY = "import time; held = [bytearray(b'x' * (8 << 20)) for _ in range(128) if not time.sleep(0.01)]"

BUSY = "import time\nwhile time.process_time() < 1.5: pass"
# A worker that starts a child, and then says both their ids.
FAMILY = """
import os, subprocess, sys, time
from ovserve.worker import messages
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], stdout=subprocess.DEVNULL)
sys.stdout.buffer.write(messages.encode(messages.Started(os.getpid())))
sys.stdout.buffer.write(messages.encode(messages.Heartbeat(messages.Status(running=child.pid))))
sys.stdout.flush()
time.sleep(100)
"""


def in_child(program):
    return f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {program!r}]) or 7)"


def load(version, limit=8 << 30, hang_seconds=120, *, opened=True):
    """Gives the fields of the loaded worker's /proc/PID/status."""

    async def run():
        worker = await ProcessWorker.start(hang_seconds)
        try:
            if opened:
                await worker.open(version, ModelConfig.of(device="CPU"), limit)
            await worker.load(limit, limit)
            assert Path(f"/proc/{worker.pid}/fd/0").resolve() == Path(os.devnull)  # or DLLs would wait for it
            return Path(f"/proc/{worker.pid}/status").read_text().split()
        finally:
            worker.close()
            await worker.ended

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (GREEDY, r"stopped at [34]\d\d MiB, over the limit of 300 MiB"),
        (in_child(GREEDY), "over the limit of 300 MiB"),
        (in_child(BUSY), "exited with status 7"),
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9 while loading"),
        ("import time; time.sleep(60)", "did no work for 1 s"),
    ],
)
def test_a_load_that_goes_wrong_is_an_error(toy, monkeypatch, program, message):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-c", program])
    with pytest.raises(ModelError, match=message):
        load(toy, 300 << 20, 1, opened=False)


@pytest.mark.parametrize("end", [ProcessWorker.close, lambda worker: psutil.Process(worker.pid).kill()])
def test_a_worker_behind_a_launcher_is_found_and_leaves_nothing_behind(monkeypatch, end):
    monkeypatch.setattr(worker_client, "_COMMAND", [sys.executable, "-c", in_child(FAMILY)])

    async def run():
        worker = await ProcessWorker.start(120)
        async with asyncio.timeout(60):
            while not worker.status.running:
                await asyncio.sleep(0.01)
            child = psutil.Process(worker.status.running)
            assert child.ppid() == worker.pid != worker.process.pid
            end(worker)
            await worker.ended
        eventually(lambda: has_ended(child), 30)

    asyncio.run(run())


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
    (ram,) = NativeBackend(smol_fp16.folder, EngineConfig("CPU")).loader(8 << 30).planner.plan().memories
    load(smol_fp16)  # compiles the kernels
    status = load(smol_fp16)
    loaded, peak = (int(status[status.index(key) + 1]) << 10 for key in ("VmRSS:", "VmHWM:"))
    assert loaded == pytest.approx(ram.loaded, rel=0.15)
    assert peak < 1.1 * (loaded + ram.peak - ram.loaded)


def test_a_model_that_doesnt_fit_is_a_503_with_the_numbers(repository, toy):
    with served("--repo", repository.root, "--memory-limit", "320MiB") as client:
        with pytest.raises(openai.InternalServerError, match=r"needs \d+ MiB.*has 184 MiB") as caught:
            client.chat.completions.create(model="toy", messages=user("Hi"))
        assert caught.value.status_code == 503


def test_a_message_that_cant_be_obeyed_ends_the_worker_in_words():
    garbled = (1).to_bytes(8) + b"\xc1"
    done = subprocess.run([sys.executable, "-m", "ovserve.worker"], input=garbled, capture_output=True, timeout=120)
    assert done.returncode == 1 and b"DecodeError" in done.stderr
