import subprocess
import sys

import pytest

from tests.support.models import ROOT


def test_a_short_soak(toy):
    """It is too short to warm up, and shares its cores, so growth and health's delay are left to the full one."""
    flags = "--requests 500 --swaps 1 --kills 1 --growth-mb 200 --health-ms 60000 --hostile-seconds 0"
    line = [sys.executable, ROOT / "scripts/soak.py", "--converted", toy.folder, *flags.split()]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("'right'", "'cancelled'")) and "is now version 2" in done.stderr


@pytest.mark.slow
def test_no_hostile_client_passes_the_memory_limit_or_keeps_a_short_chat_waiting():
    clients = "idle_connections many_images large_bodies empty_arrays counted_tokens large_grpc_messages large_enum"
    clients = [*clients.split(), "endless_replies", "looping_template"]
    line = [sys.executable, ROOT / "scripts/measure_bounds.py", "--seconds", "2", *clients]
    done = subprocess.run(line, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in clients)
