from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import openai
import pytest
import torch
import transformers

import ovserve
from tests.support.models import CASES, unpack
from tests.support.server import eventually, served

GPT2 = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Once upon a time, in a land far away,"]


@pytest.fixture(scope="module")
def source():
    return huggingface_hub.snapshot_download(GPT2, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def root(tmp_path_factory, source):
    repository = ovserve.Repository(tmp_path_factory.mktemp("genai"))
    assert repository.pull(GPT2, precision="fp16").origin.precision == "fp16"
    return repository.root


@pytest.fixture(scope="module")
def server(root):
    with served(GPT2, "--repo", root) as server:
        yield server


@pytest.fixture(scope="module")
def llm(root):
    """A CPU that has bfloat16 would otherwise use it, and its rounding depends on the batch."""
    with ovserve.LLM(GPT2, root, exact=True) as loaded:
        yield loaded


def complete(server, prompt=PROMPTS[0], **options):
    return server.completions.create(model=GPT2, prompt=prompt, **{"max_tokens": 6} | options)


@pytest.mark.slow
def test_gpt2_continues_as_the_reference_does(llm, source):
    tokenizer, model = (
        kind.from_pretrained(source) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    with torch.no_grad():
        expected = [
            tokenizer.decode(model.generate(**tokenizer(p, return_tensors="pt"), max_new_tokens=6)[0]) for p in PROMPTS
        ]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda prompt: llm.complete(prompt, max_tokens=6, temperature=0), PROMPTS))
    assert [prompt + reply.text for prompt, reply in zip(PROMPTS, replies, strict=True)] == expected
    assert replies[0].finish_reason == "length"


@pytest.mark.slow
def test_seeds(llm):
    options = {"max_tokens": 6, "temperature": 1.5, "seed": 3, "n": 3}
    first, again = ([choice.text for choice in llm.complete(PROMPTS[0], **options).choices] for _ in range(2))
    assert (first == again, len(set(first))) == (True, 3)


@pytest.mark.slow
def test_limits_and_cancellation(server):
    with pytest.raises(openai.BadRequestError, match="`logit_bias` can't be honoured"):
        complete(server, logit_bias={"1": 5})
    with pytest.raises(openai.BadRequestError, match="context holds 1024"):
        complete(server, "word " * 1024)
    with complete(server, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}):
        eventually(lambda: server.metric("requests_running"))
    eventually(lambda: not server.metric("requests_running"), 5)


def test_our_own_family_runs_on_genai_when_asked(tmp_path):
    with ovserve.LLM(unpack("dense-awq", tmp_path / "export"), engine="genai") as llm:
        assert type(llm._model.engine).__name__ == "GenaiEngine"
        reply = llm.complete(CASES[0]["prompt_ids"], temperature=0)
    assert (reply.tokens, reply.finish_reason) == (CASES[0]["output_ids"], "stop")


def test_without_the_extra_the_message_names_it(tmp_path, source, monkeypatch):
    monkeypatch.setattr("ovserve.converters.exporting.find_spec", lambda _: None)
    with pytest.raises(ovserve.ModelError, match=r"ovserve\[export\]"):
        ovserve.Repository(tmp_path).pull(source)
    assert not list(tmp_path.iterdir())
