import shutil

import pytest

import ovserve
from ovserve.chat.defaults import family_sampling
from ovserve.common.request import parse
from ovserve.protocols.ollama.requests import Generating
from tests.support.models import edit_json

THINKING, DIRECT = (1.0, 0.95, 20, 1.5), (0.7, 0.8, 20, 1.5)


def sampling(generation):
    options = generation.options
    return options.temperature, options.top_p, options.top_k, options.presence_penalty


def test_a_stored_qwen3_5_that_names_no_settings_gets_those_of_each_requests_mode(tmp_path, toy, llm):
    edit_json(shutil.copytree(toy.folder, tmp_path / "m/1") / "manifest.json", sampling={})
    with ovserve.LLM("m", tmp_path) as silent:
        for options, expected in (
            ({}, THINKING),
            ({"reasoning_effort": "none"}, DIRECT),
            ({"chat_template_kwargs": {"enable_thinking": False}}, DIRECT),
            ({"presence_penalty": 0, "top_k": 3}, (1.0, 0.95, 3, 0)),
        ):
            assert sampling(silent._chat("Hi", options)) == expected
        assert [sampling(silent._complete(text, {})) for text in ("Hi<think>\n", "Hi")] == [THINKING, DIRECT]
        for think, expected in ((True, THINKING), (False, DIRECT)):
            body = {"prompt": "Hi", "think": think}
            assert sampling(parse(body, Generating).prepare(silent._model, body)) == expected
    assert sampling(llm._chat("Hi", {"reasoning_effort": "none"})) == (1.0, 0.95, 20, 0)  # its own file's


@pytest.mark.parametrize(
    ("family", "width", "expected"),
    [
        ("qwen3_5", 1024, (1.0, 2.0)),
        ("qwen3_5", 2560, (0.7, 1.5)),
        ("qwen3_5_moe", 2048, (0.7, 1.5)),
        ("llama", 1024, (0.7, None)),
    ],
)
def test_the_small_models_have_settings_of_their_own(family, width, expected):
    chosen = family_sampling({"model_type": family, "text_config": {"hidden_size": width}}, thinking=False)
    assert (chosen["temperature"], chosen.get("presence_penalty")) == expected
