"""The table of fields, with no server."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as BetaMessage
from anthropic.types.message_create_params import MessageCreateParamsStreaming as Message
from ollama._types import ChatRequest, GenerateRequest, Options
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatCompletion
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Response

from ovserve.common.request import Implied
from ovserve.errors import RequestError
from ovserve.protocols.field_table import FIELDS, Unsupported
from ovserve.protocols.fields import read_fields

SCHEMA = {"type": "integer"}
BY_SCHEMA = {"response_format": {"type": "json_schema", "schema": SCHEMA}}


def options(body):
    return {name: value for name, value in read_fields(body, ()).options.items() if value is not None}


def test_the_sdks_fields_are_in_the_table():
    """Their newest releases add a few, which are ignored until someone has looked at them."""
    names = {
        name for kind in (ChatCompletion, Completion, Response, Message, BetaMessage) for name in kind.__annotations__
    }
    names |= {*ChatRequest.model_fields, *GenerateRequest.model_fields, *Options.model_fields}
    assert len(names - FIELDS.keys()) <= len(names) // 10, names - FIELDS.keys()


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        *(({name: 7}, {"max_tokens": 7}) for name in ("n_predict", "max_completion_tokens", "max_new_tokens")),
        *(({name: -1}, {}) for name in ("max_tokens", "n_predict", "max_output_tokens", "seed", "repeat_last_n")),
        ({"options": {"num_predict": 7.0, "num_ctx": 9, "low_vram": True}, "top_k": 3}, {"max_tokens": 7, "top_k": 3}),
        ({"extra_body": {"top_k": 5, "min_p": 0.5}, "top_k": 3}, {"top_k": 3, "min_p": 0.5}),
        ({"max_tokens": 3, "max_completion_tokens": 4}, {"max_tokens": 4}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5, "repetition_window": Implied(64)}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 8}, {"repetition_penalty": 1.5, "repetition_window": 8}),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0, "n_probs": 0}, {}),
        ({"n_probs": 4}, {"logprobs": 4}),
        ({"logit_bias": [[5, False], [6, 1.5]]}, {"logit_bias": {5: -100, 6: 1.5}}),
        ({"do_sample": False, "temperature": 1}, {"temperature": 0}),
        *(({name: SCHEMA}, BY_SCHEMA) for name in ("format", "json_schema", "guided_json")),
        ({"structured_outputs": {"json": '{"type": "integer"}', "disable_fallback": True, "regex": None}}, BY_SCHEMA),
        ({"response_format": {"type": "text"}, "json_schema": SCHEMA, "grammar": ""}, BY_SCHEMA),
        ({"guided_choice": ["a"]}, {"response_format": {"type": "choice", "choice": ["a"]}}),
        ({"reasoning": {"exclude": True}}, {"include_reasoning": False}),
        ({"chat_template_kwargs": {"thinking_budget": 9}}, {"thinking_budget": 9}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking_budget": 9}),
        ({"reasoning": {"max_tokens": 9}}, {"thinking_budget": 9}),
        ({"reasoning_budget_tokens": -1}, {}),
        # What front ends send for every sampler that their user has left off.
        ({"typical_p": 1, "mirostat": 0, "mirostat_tau": 5, "top_n_sigma": -1, "lora": [], "dry_multiplier": 0.0}, {}),
        ({"user": "u", "store": True, "tools": [], "tool_choice": "auto", "not_known_to_anyone": 1}, {}),
    ],
    ids=str,
)
def test_spellings(sent, meant):
    assert options(sent) == meant


OFF = [{name: False} for name in ("think", "thinking", "enable_thinking", "reasoning")]
OFF += [{"reasoning": each} for each in ({"effort": "none"}, {"enabled": False}, {"max_tokens": 0}, "off")]
OFF += [{"thinking": {"type": "disabled"}}, {"reasoning_effort": "minimal"}, {"thinking_token_budget": 0}]
OFF += [{"options": {"think": False}}, {"enable_thinking": False, "reasoning_effort": "high"}]
ON = [{name: True} for name in ("think", "thinking", "enable_thinking", "reasoning")]
ON += [{"think": "low"}, {"thinking": {"type": "adaptive"}}, {"reasoning": {"max_tokens": 5}}, {"reasoning": "on"}]


@pytest.mark.parametrize("sent", OFF + ON + [{}, {"reasoning": {"summary": "auto"}}, {"thinking_budget": 5}], ids=str)
def test_every_spelling_of_thinking(sent):
    assert read_fields(sent, ()).thinks is (False if sent in OFF else True if sent in ON else None)


def test_a_field_that_is_not_obeyed_is_refused_by_name():
    refused = [{name: 3} for name, handling in FIELDS.items() if isinstance(handling, Unsupported)]
    refused += [{"system": "Be brief"}, {"n_predict": "many"}, {"think": "hard"}, {"samplers": ["min_p", "top_k"]}]
    refused += [{"structured_outputs": {"structural_tag": "x"}}, {"format": "json", "guided_regex": "a"}, {"n_cmpl": 2}]
    for sent in refused:
        with pytest.raises(RequestError, match=f"`{[*sent][-1]}`") as caught:
            read_fields(sent, (), lacks=["n"])
        assert caught.value.field == [*sent][-1]
