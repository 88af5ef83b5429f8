"""What an install holds, and that it works outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support.models import ROOT, TOY, user
from tests.support.server import started

SOURCES = [path for folder in ("ovserve", "graphs", "converters", "configs") for path in (ROOT / folder).rglob("*.py")]
APP = """
import importlib.util, sys
import converters, graphs, ovserve
assert (graphs.OWNER, converters.OWNER, importlib.util.find_spec("torch")) == ("app", "app", None)
assert importlib.util.find_spec("transformers") is None
assert ovserve.__file__.startswith(sys.prefix)
print(ovserve.LLM(sys.argv[1], "repo").chat("What is 2 + 2?", temperature=0).text)
"""


def test_every_package_is_listed():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name if name.startswith("ovserve") else f"ovserve.{name}" for name in found}


def test_calls_that_windows_lacks_are_in_one_file():
    lacking = re.compile(
        r"madvise|MAP_PRIVATE|prctl|fcntl|SIGKILL|SIGHUP|add_signal_handler|os\.(fork|killpg|sched_|pread|get.?uid)|sys\.platform"
    )
    assert [path.name for path in SOURCES if lacking.search(path.read_text(encoding="utf-8"))] == ["posix.py"]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_install_works_beside_an_apps_own_modules(tmp_path, origin):
    """Both are of the last commit."""

    def run(*line):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(line, cwd=tmp_path, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "venv", "venv")
    python, package = tmp_path / "venv/bin/python", f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", package)
        (package,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "-q", "--no-compile", package)
    for module in ("graphs", "converters"):
        (tmp_path / f"{module}.py").write_text('OWNER = "app"')
    assert run(python, "-c", APP, TOY) == "The sum is 4.\n"
    assert "GPU" in run(python.with_name("ovserve"), "plan", "toy", "--repo", "repo", "--profile", "arc-b580")
    with started(
        "serve", "toy", "--repo", "repo", "--rest-port", 0, "--grpc-port", 0, cwd=tmp_path, python=python
    ) as server:
        reply = server.chat.completions.create(model="toy", messages=user("What is 2 + 3?"), temperature=0)
        assert reply.choices[0].message.content == "The sum is 5."
