"""Runs the manual's commands and examples, with the toy models under the names of the real ones."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing

import pytest

import ovserve
from tests.support.hub import Hub, run_cli
from tests.support.models import ROOT, SMOL, TOY
from tests.support.server import free_port, started

PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))}
ENCODERS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# These install, or belong to other programs. test_package.py covers installing.
NOT_RUN = {"python3", "pip", "pytest", "docker", "sudo", "export", "ray", "claude", "lm_eval"}
SLOW = {"cluster.md", "encoders.md", "models.md", "ollama.md", "ovms.md", "performance.md", "server.md"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(text):
    for line in re.split(r"\n| && ", text.replace("\\\n", "")):
        if words := shlex.split(line.replace(".venv/bin/", ""), comments=True):
            yield words


@pytest.fixture(scope="module")
def models(tmp_path_factory, toy, moe):
    root = tmp_path_factory.mktemp("models")
    for name, version in (("Qwen/Qwen3.5-4B", toy), (SMOL, toy), ("Qwen/Qwen3.5-35B-A3B", moe), ("qwen", toy)):
        shutil.copytree(version.folder, root / name / "1")
    (root / "config.json").write_text(json.dumps({"model_config_list": [{"config": {"name": "qwen"}}]}))
    return ovserve.Repository(root)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name, page in PAGES.items() if blocks(page)],
)
def test_examples_run(tmp_path, models, name):
    rest, grpc = str(free_port()), str(free_port())
    for encoder in (encoder for encoder in ENCODERS if encoder in PAGES[name].read_text(encoding="utf-8")):
        models.resolve(encoder)
    with closing(Hub(tmp_path)) as hub, ExitStack() as serving:
        hub.folders = dict.fromkeys(("Qwen/Qwen3.5-4B", "OpenVINO/Qwen3-8B-int4-ov"), TOY)
        options = {"env": hub.environment | {"OVSERVE_REPO": str(models.root)}, "cwd": ROOT}
        for language, text in blocks(PAGES[name]):
            text = re.sub(r"(?<= )(/srv)?/models", str(models.root), text).replace("--device GPU", "--device CPU")
            text = re.sub(r"\b(8000|11434)\b", rest, text).replace("9000", grpc)
            if language == "python":
                assert subprocess.check_output([sys.executable, "-c", text], **options).strip()
            elif language not in ("sh", "powershell"):
                assert {"json": json, "toml": tomllib}[language].loads(text)
            for program, *line in commands(text) if language == "sh" else ():
                if program == "curl":
                    assert subprocess.check_output(["curl", "--fail", "--silent", "--noproxy", "*", *line])
                elif program == "python":  # a benchmark
                    usage = subprocess.check_output([sys.executable, line[0], "--help"], text=True, **options)
                    assert all(word in usage for word in line if word.startswith("--"))
                elif program != "ovserve":
                    assert program in NOT_RUN
                elif line[0] in ("serve", "cluster") or "--rest_port" in line:
                    serving.close()
                    ports = [] if "--rest_port" in line else ["--rest-port", rest, "--grpc-port", grpc]
                    assert serving.enter_context(started(*line, *ports, **options)).fetch("/health")[0] == 200
                else:
                    done = run_cli(*line, input="Hello", **options)
                    assert done.returncode == 0 and done.stdout, done.stderr


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (file or page.name)).read_text(encoding="utf-8"), re.MULTILINE
            )
            assert anchor in ["", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings)], (
                page
            )


def test_the_chart_shows_the_tables_figures():
    chart = runpy.run_path(ROOT / "scripts/draw_chart.py")["draw"](PAGES["performance.md"].read_text(encoding="utf-8"))
    assert chart == (ROOT / "docs/speed.svg").read_text(encoding="utf-8") and chart.count("x)") == 9
