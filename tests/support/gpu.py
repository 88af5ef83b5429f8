"""A GPU for tests: a real one of Intel's if there is one, or else the emulated one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import pytest

from tests.support.models import ROOT

RIG = ROOT / "tests/rigs/emulated_gpu/run"
# The plugin's fusions differ below 128 execution units.
METEOR_LAKE, IRIS_XE = {"EUS": "128"}, {"EUS": "96"}
ARC_A770, ARC_B580 = ({"XMX": "1", "DISCRETE": "1", "IP": ip, "EUS": "160"} for ip in ("0x030DC008", "0x05004004"))
_DRIVERS = "OCL_ICD_VENDORS"


@dataclass(frozen=True)
class Gpu:
    environment: dict[str, str]

    def call(self, function, *arguments):
        """In a new process, as the environment must be there when it starts."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            with patch.dict(os.environ, self.environment, clear=True):
                result = pool.submit(function, *arguments)
            return result.result()


def hide_gpus():
    """Tests that don't ask for a GPU are about the CPU. This works on Linux."""
    os.environ.setdefault("OVSERVE_TEST_DRIVERS", os.environ.get(_DRIVERS, ""))
    os.environ[_DRIVERS] = os.devnull


def real_or_emulated(model, cache_home):
    """One real GPU serves for every model."""
    if (real := _real()) is None:
        return emulated(model, cache_home)
    return Gpu(real | dict.fromkeys(("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"), str(cache_home)))


def emulated(model, cache_home):
    if sys.platform != "linux":
        pytest.skip("This needs an Intel GPU or the emulated one, which runs only on Linux")
    settings = {f"EMULATED_GPU_{name}": value for name, value in model.items()} | {"XDG_CACHE_HOME": str(cache_home)}
    done = subprocess.run([RIG, "env", "-0"], capture_output=True, text=True, env=os.environ | settings)
    if done.returncode:
        pytest.skip(f"This needs an Intel GPU or the emulated one. {done.stderr.strip()}")
    return Gpu(dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry))


@cache
def _real():
    environment = {name: value for name, value in os.environ.items() if name != _DRIVERS}
    if drivers := os.environ.get("OVSERVE_TEST_DRIVERS"):
        environment[_DRIVERS] = drivers
    return environment if Gpu(environment).call(_has_gpu) else None


def _has_gpu():
    from ovserve.placement.gpus import find_gpu

    return find_gpu("AUTO") is not None
