import os
import sys

import huggingface_hub
import pytest

import ovserve
import ovserve.graphs.runtime
from tests.support.models import SMOL, TOY, TOY_MOE, copy_toy

# Two files are tested at once, and torch's threads would spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# optimum-intel installs it, and a build that doesn't match torch's breaks transformers' imports.
sys.modules["torchvision"] = None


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
