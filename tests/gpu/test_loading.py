"""The canaries and the stage cache, through the command line."""

import json
import re
from pathlib import Path

import pytest

from tests.support.gpu import IRIS_XE, METEOR_LAKE, emulated, real_or_emulated
from tests.support.hub import run_cli
from tests.support.models import user
from tests.support.server import served

pytestmark = pytest.mark.gpu
QUESTION, ANSWER = "Count from 8 to 11", "8, 9, 10, 11"
FLAT_ACTIVATIONS = "from ovserve.graphs.forms.paged import PagedForm\nPagedForm.middle_axes = ()\n"
CRASHING = """import faulthandler
from ovserve.engine.execution.paged_segment import PagedSegment
forward = PagedSegment.forward
PagedSegment.forward = lambda self, *given: faulthandler._sigsegv() if self._target.remote else forward(self, *given)
"""


def run(toy, environment):
    done = run_cli("run", toy.folder, QUESTION, "--no-think", "--temperature", 0, env=environment)
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr
    return done.stderr


def kept(environment, pattern):
    return list(Path(environment["XDG_CACHE_HOME"]).glob(f"**/gpu/*/*/{pattern}"))


@pytest.mark.parametrize("model", [METEOR_LAKE, IRIS_XE], ids=["128 EUs", "96 EUs"])
def test_with_two_dimensional_activations_the_canaries_refuse_the_gpu(toy, new_cache, tmp_path, model):
    (tmp_path / "sitecustomize.py").write_text(FLAT_ACTIVATIONS)
    environment = emulated(model, new_cache()).environment | {"PYTHONPATH": str(tmp_path)}
    assert re.search(
        "3 of 3 stages run on the CPU: its first .* stage (disagrees|crashed|gives)", run(toy, environment)
    )
    driver = json.loads(kept(environment, "verdict.json")[0].read_bytes())["driver"]
    with served("toy", "--repo", toy.folder.parents[1], env=environment) as server:
        assert re.search(r"failed a check with driver (\d+\.\S+)\. ", server.log)[1] == driver
        reply = server.chat.completions.create(model="toy", messages=user(QUESTION), temperature=0)
        assert reply.choices[0].message.content == ANSWER


def test_a_crash_in_the_canaries_costs_a_server_only_the_gpu(toy, new_cache, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    environment = real_or_emulated(METEOR_LAKE, new_cache()).environment | {"PYTHONPATH": str(tmp_path)}
    with served("toy", "--repo", toy.folder.parents[1], env=environment) as server:
        assert "stage crashed the process" in server.log
        reply = server.chat.completions.create(model="toy", messages=user(QUESTION), temperature=0)
        assert reply.choices[0].message.content == ANSWER


def test_a_later_load_needs_no_trial_and_damaged_stages_are_compiled_again(toy, new_cache):
    environment = real_or_emulated(METEOR_LAKE, new_cache()).environment
    assert "checking its results" in run(toy, environment)
    stages = {path: path.stat().st_mtime_ns for path in kept(environment, "stages/*.blob")}
    assert (run(toy, environment), len(stages)) == ("", 3)
    assert [path.stat().st_mtime_ns for path in stages] == list(stages.values())
    for path in kept(environment, "stages/*"):
        path.chmod(0o600)
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 4)
            file.write(bytes(path.stat().st_size // 2))
    assert run(toy, environment) == ""


def test_check(gpu, toy):
    done = run_cli("check", toy.folder, "--context-length", 256, "--max-sequences", 16, env=gpu.environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("error against the CPU"), "GPU driver" in done.stdout) == (3, True)
