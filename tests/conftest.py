import os
import shutil
import signal
import sys
from contextlib import contextmanager

# Two files are tested at once, and idle threads would spin. It comes before NumPy loads, because calibration rounds
# alike in two processes only if their products use the same number of threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import huggingface_hub
import pytest

import ovserve
import ovserve.graphs.runtime
from ovserve.converters.tokenizer import converting_tokenizer
from tests.support.gpu import hide_gpus
from tests.support.models import SMOL, TOY, TOY_MOE, copy_toy, qwen_template

# optimum-intel installs it, and a build that doesn't match torch's breaks transformers' imports.
sys.modules["torchvision"] = None
hide_gpus()
# A shell makes its background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped")


def pytest_collection_modifyitems(items):
    """A class that inherits another project's suite names the tests of it that don't apply."""
    items[:] = [item for item in items if not item.name.startswith(getattr(item.cls, "left_out", ()))]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skips((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _without_skips((yield), item.config)


def _without_skips(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.fixture(scope="session", autouse=True)
def tokenizers_converted_once(tmp_path_factory):
    """Most test models share one tokenizer, whose conversion takes longer than all their weights."""
    converted = {}

    @contextmanager
    def converting(definition, folder):
        if definition in converted:
            yield
        else:
            with converting_tokenizer(definition, kept := tmp_path_factory.mktemp("tokenizer")):
                yield
            converted[definition] = kept
        shutil.copytree(converted[definition], folder, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ovserve.converters.text_files.converting_tokenizer", converting)
        yield


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """Shared by all tests, so none may change a model in it."""
    return ovserve.Repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="session")
def toy(repository):
    return repository.pull(str(TOY), "toy")


@pytest.fixture(scope="session")
def toy_fp16(repository):
    return repository.pull(str(TOY), "toy-fp16", "fp16")


@pytest.fixture(scope="session")
def moe_source(tmp_path_factory):
    return copy_toy(tmp_path_factory.mktemp("source") / "moe", TOY_MOE)


@pytest.fixture(scope="session")
def moe(repository, moe_source):
    return repository.pull(str(moe_source))


@pytest.fixture(scope="session")
def smol_source():
    return huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="session")
def smol(repository, smol_source):
    return repository.pull(SMOL)


@pytest.fixture(scope="session")
def smol_fp16(repository, smol_source):
    return repository.pull(SMOL, "smol-fp16", "fp16")


@pytest.fixture(scope="session")
def llm(repository, toy):
    with ovserve.LLM("toy", repo=repository.root) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def qwen_toys(tmp_path_factory):
    """A repository of both toys with Qwen's own template, which tools and images need."""
    folder = tmp_path_factory.mktemp("qwen")
    repository = ovserve.Repository(folder / "repo")
    for name, toy in (("dense", TOY), ("moe", TOY_MOE)):
        shutil.copyfile(qwen_template(), copy_toy(folder / name, toy) / "chat_template.jinja")
        repository.pull(str(folder / name))
    return repository


@pytest.fixture(scope="session")
def qwen_llm(qwen_toys):
    with ovserve.LLM("dense", qwen_toys.root) as loaded:
        yield loaded
