"""Models that were stored in format 1. Every later release must open these very files."""

import base64
import shutil
import tarfile
from dataclasses import replace

import pytest

import ovserve
from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.generation import Generation
from ovserve.chat.replies import collect
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.common.events import Prompt
from ovserve.common.request import SamplingParams
from ovserve.repository.verification import verify
from tests.support.images import in_base64
from tests.support.models import ALL_CASES, ALL_MOE_CASES, ROOT, edit_json
from tests.support.sdks import parts


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("format-1"), filter="data")
    return ovserve.Repository(folder)


@pytest.mark.parametrize(("name", "cases"), [("dense", ALL_CASES), ("moe", ALL_MOE_CASES)])
def test_it_thinks_sees_and_drafts(repository, name, cases):
    version, by_id = repository.find(name), {case["id"]: case for case in cases}
    verify(version)
    with ovserve.LLM(name, repository.root) as llm:
        reply = llm.chat("What is 37 + 45?", temperature=0)
        assert reply.reasoning and reply.text == "The sum is 82."
        assert llm._model.engine.speculator.head and llm._model.engine.status().accepted

        # Its template has no place for an image, so the prompt is put together here.
        model, preprocessor, case = llm._model, llm._model._preprocessor, by_id["image_halves-0"]
        (part,) = [
            part for message in case["request"]["messages"] for part in parts(message) if part["type"] == "image"
        ]
        image = replace(
            preprocessor._attachments._reader.read(base64.b64decode(in_base64(part))),
            start=case["prompt_ids"].index(preprocessor._placeholder),
        )
        looking = Generation(
            model.engine,
            model.tokenizer,
            [Prompt(case["prompt_ids"], (image,))],
            SamplingParams(temperature=0),
            lambda: MarkupParser(Hermes()),
        )
        assert collect(looking.stream()).tokens == case["output_ids"]


def test_a_newer_format_is_refused(repository, tmp_path):
    folder = shutil.copytree(repository.find("dense").folder, tmp_path / "newer/1")
    edit_json(folder / "manifest.json", format=2, files="changed beyond reading")
    with pytest.raises(ovserve.ModelError, match="is in format 2, and this ovserve reads up to 1; upgrade it"):
        ovserve.LLM("newer", tmp_path)
