import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import huggingface_hub
import openai
import pytest
import torch
import transformers

import ovserve
from ovserve.backends.genai_turns import Turns
from ovserve.chat.replies import collect
from ovserve.engine.sequence import Sequence
from tests.support.grammars import Enforced
from tests.support.models import CASES, qwen_template, unpack
from tests.support.schemas import SCHEMAS, validator_of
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
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        complete(server, "word " * 1024)
    with complete(server, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}):
        eventually(lambda: server.metric("requests_running"))
    eventually(lambda: not server.metric("requests_running"), 5)


@pytest.mark.slow
def test_a_server_knows_what_its_worker_can_do(server):
    assert complete(server, extra_body={"guided_choice": [" Rome"], "repeat_penalty": 1.1}).choices[0].text == " Rome"
    for name, value in (("cache_salt", "tenant"), ("bad_words", ["Rome"])):
        with pytest.raises(openai.BadRequestError, match=f"`{name}` can't be honoured"):
            complete(server, extra_body={name: value})


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    export = unpack("dense-awq", tmp_path_factory.mktemp("export"))
    shutil.copyfile(qwen_template(), export / "chat_template.jinja")
    with ovserve.LLM(export, engine="genai") as loaded:
        yield loaded


def test_our_own_family_runs_on_genai_when_asked(toy):
    assert type(toy._model.engine).__name__ == "GenaiEngine"
    reply = toy.complete(CASES[0]["prompt_ids"], temperature=0)
    assert (reply.tokens, reply.finish_reason) == (CASES[0]["output_ids"], "stop")


def test_what_ends_a_reply(toy):
    prompt, tokens = CASES[0]["prompt_ids"], CASES[0]["output_ids"]
    ask = partial(toy.complete, prompt, temperature=0, max_tokens=len(tokens) + 4)
    assert ask(stop_token_ids=[tokens[1]], ignore_eos=True).tokens == tokens[:2]
    assert (
        len(ask(ignore_eos=True).tokens) == len(ask(ignore_eos=True, stop_token_ids=[2025]).tokens) == len(tokens) + 4
    )
    assert tokens[-1] not in (longer := ask(min_tokens=len(tokens) + 2).tokens)[: len(tokens) + 2]
    assert len(longer) > len(tokens) + 2


@pytest.mark.parametrize("held", [{}, {"response_format": {"type": "regex", "regex": "a{2000}"}}], ids=["free", "held"])
def test_one_request_cant_hold_the_model(toy, held):
    with closing(
        toy._model.complete([[5, n] for n in range(3)], {"n": 128, "ignore_eos": True} | held).stream()
    ) as hog:
        next(hog)
        assert toy.complete(CASES[0]["prompt_ids"], temperature=0).tokens == CASES[0]["output_ids"]
        status = toy._model.engine.status()
        assert status.running + status.waiting >= 3 * 128
    eventually(lambda: not toy._model.engine.status().waiting)


def test_a_preempted_reply_goes_on_as_it_would_have(tmp_path):
    ask = {"temperature": 0, "ignore_eos": True, "max_tokens": 12, "n": 2}
    with ovserve.LLM(unpack("qwen2", tmp_path), engine="genai", max_sequences=2, exact=True) as llm:
        alone = llm.complete([5, 6], **ask | {"max_tokens": 100, "n": 1}).tokens
        deltas = [next(stream := llm.stream_completion([5, 6], **ask | {"max_tokens": 100}))]
        llm.complete([7], **ask)
        assert [choice.tokens for choice in collect([*deltas, *stream]).choices] == [alone] * 2


def test_a_sequence_that_gets_no_blocks_takes_them_from_a_greedy_request():
    stopped = []
    turns = Turns(8, lambda _: None, stopped.append)
    hogs = [Sequence([1], request=1) for _ in range(4)]
    for sequence in (*hogs, Sequence([2], request=2)):
        turns.add(sequence, pinned=False)
    for usage in [0.5] * 100 + [0.99]:
        assert not stopped
        turns.schedule(usage)
        for hog in hogs:
            turns.advanced(hog)
    assert stopped == hogs[-1:]


def test_a_format_that_allows_nearly_any_token_allows_the_end_too(toy):
    wanted = {"type": "regex", "regex": "[^#]+"}
    assert toy.chat("Repeat: lamp", response_format=wanted, temperature=0, max_tokens=40).text == "lamp"


def test_a_format_holds_after_thinking_that_is_free_or_cut_short(toy):
    ask = partial(toy.chat, "What is 37 + 45?", temperature=0, max_tokens=200)
    wanted, thoughts = {"type": "regex", "regex": r"Sum: \d\d!"}, ask(reasoning_effort="high").reasoning
    for options in (
        {"reasoning_effort": "none"},
        {"reasoning_effort": "high"},
        {"reasoning_effort": "high", "thinking_budget": 3},
    ):
        reply = ask(response_format=wanted, **options)
        assert re.fullmatch(wanted["regex"], reply.text) and reply.finish_reason == "stop"
        assert thoughts.startswith(reply.reasoning)
        assert (reply.reasoning == thoughts) == (options == {"reasoning_effort": "high"})
    assert not ask(reasoning_effort="high", thinking_budget=0).reasoning
    reply = ask(reasoning_effort="high", thinking_budget=3)
    assert reply.text and thoughts.startswith(reply.reasoning) and 0 < len(reply.reasoning) < len(thoughts)


@pytest.mark.parametrize(
    ("choice", "strict", "city"), [("auto", False, "Paris"), ("auto", True, "Rome"), ("required", False, "Rome")]
)
def test_calls_are_held_if_required_or_strict(toy, choice, strict, city):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema, "strict": strict}}]
    ask = partial(toy.chat, tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=0, max_tokens=200)
    assert [json.loads(call.arguments) for call in ask("What is the weather in Paris?").tool_calls] == [{"city": city}]
    assert (ask("Repeat: lamp").text == "lamp") == (choice == "auto")


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """It has none of the names that openvino-genai looks for."""
    with ovserve.LLM(unpack("qwen2", tmp_path_factory.mktemp("random")), engine="genai") as loaded:
        yield loaded


@pytest.mark.parametrize("name", ["zod4/contact", "zod4/numbers", "zod4/records", "zod3/odd_keys", "pydantic/Owner"])
def test_a_random_model_writes_only_what_a_real_schema_allows(random_model, name):
    wanted = {"type": "json_schema", "schema": SCHEMAS[name], "strict": True}
    reply = random_model.complete("a", response_format=wanted, temperature=1, seed=0, n=4, max_tokens=300)
    matcher = Enforced(SCHEMAS[name], "answer").matcher
    for choice in reply.choices:
        # A random model seldom ends a string, so what is cut off must be the start of a valid value.
        written = list(choice.text.rstrip("\ufffd").encode())
        assert matcher.validate_tokens(written) == len(written) > 10, choice.text
        assert choice.finish_reason == "length" or validator_of(SCHEMAS[name]).is_valid(json.loads(choice.text))


@pytest.mark.parametrize(("least", "most"), [(64, 64), (65, 200), (130, None)])
def test_a_large_count_is_kept(random_model, least, most):
    wanted = {"type": "regex", "regex": f"[0-9]{{{least},{most or ''}}}"}
    reply = random_model.complete("a", response_format=wanted, temperature=1, seed=0, n=3, max_tokens=250)
    assert all(re.fullmatch(wanted["regex"], choice.text) for choice in reply.choices)


def test_a_regex_that_would_take_minutes_to_compile_is_refused(random_model):
    with pytest.raises(ovserve.RequestError, match="too complex"):
        random_model.complete("a", response_format={"type": "regex", "regex": "(.*[a-m].{25}){9}"})


def test_a_model_whose_tokenizer_grammars_cant_read_still_writes_free_text(tmp_path, monkeypatch):
    monkeypatch.setattr("ovserve.engine.grammar_tokenizer.LLTokenizer", Mock(side_effect=ValueError))
    with ovserve.LLM(unpack("qwen2", tmp_path / "export"), engine="genai") as llm:
        assert len(llm.complete("a", max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(ovserve.RequestError, match="tokenizer doesn't allow"):
            llm.complete("a", response_format={"type": "json_object"})


def test_gbnf_works_and_lark_is_refused(random_model):
    ask = partial(random_model.complete, "a", temperature=1, seed=0)
    reply = ask(response_format={"type": "grammar", "grammar": 'root ::= "<think>" [a-c]{2} "é\\"" | "[" root "]"'})
    assert re.fullmatch(r'\[*<think>[a-c]{2}é"\]*', reply.text)
    with pytest.raises(ovserve.RequestError, match="GBNF and not Lark"):
        ask(response_format={"type": "grammar", "grammar": 'start: "a"'})


def test_without_the_extra_the_message_names_it(tmp_path, source, monkeypatch):
    monkeypatch.setattr("ovserve.converters.exporting.find_spec", lambda _: None)
    with pytest.raises(ovserve.ModelError, match=r"ovserve\[export\]"):
        ovserve.Repository(tmp_path).pull(source)
    assert not list(tmp_path.iterdir())
