"""What becomes of each field that a request to generate may have, on any route.

The fields are those of OpenAI, Anthropic, vLLM, llama.cpp, Ollama, OpenRouter and OVMS. Where two set one option, the
later in the table wins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ovserve.common.request import SamplingParams
from ovserve.protocols import spellings
from ovserve.protocols.http import Json


@dataclass(frozen=True)
class Obeyed:
    """As the field of ours that is named, or as the fields that a function gives."""

    target: str | Callable[[Any], Json]


@dataclass(frozen=True)
class Routed:
    """Obeyed by the routes that read it themselves. Elsewhere it is refused, unless it is empty."""


@dataclass(frozen=True)
class Harmless:
    """The reply is the same without it."""


@dataclass(frozen=True)
class Refused:
    """Unless it is false or empty, or has one of the `neutral` values, which ask for nothing."""

    neutral: tuple[Any, ...] = ()
    advice: str = ""


Fate = Obeyed | Routed | Harmless | Refused
TEMPLATE_FIELDS = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt", "parallel_tool_calls")

_GROUPS: list[tuple[str, Fate]] = [
    # Sampling and length
    ("max_tokens_to_sample max_new_tokens num_predict n_predict max_output_tokens", Obeyed("max_tokens")),
    ("min_new_tokens", Obeyed("min_tokens")),
    ("n_cmpl", Obeyed("n")),
    ("stop_sequences", Obeyed("stop")),
    ("repeat_penalty", Obeyed("repetition_penalty")),
    ("repeat_last_n repetition_penalty_range", Obeyed("repetition_window")),
    ("n_probs", Obeyed("logprobs")),
    *((name, Obeyed(name)) for name in (*SamplingParams.__struct_fields__, *TEMPLATE_FIELDS, "top_logprobs")),
    ("max_completion_tokens", Obeyed("max_tokens")),
    ("logit_bias", Obeyed(spellings.logit_bias)),
    ("samplers", Obeyed(spellings.samplers)),
    ("do_sample", Obeyed(spellings.do_sample)),
    ("cache_prompt", Obeyed(spellings.cache_prompt)),
    ("typical_p tfs_z", Refused((1,))),
    ("top_a dry_multiplier xtc_probability mirostat dynatemp_range smoothing_factor", Refused()),
    ("top_n_sigma adaptive_target", Refused((-1,))),
    ("min_keep best_of num_beams", Refused((1,))),
    ("use_beam_search no_repeat_ngram_size allowed_token_ids logits_processors repetition_detection", Refused()),
    ("watermarking vllm_xargs", Refused()),
    # They only tune a sampler that is refused when it is on.
    (
        "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold dynatemp_exponent",
        Harmless(),
    ),
    ("mirostat_tau mirostat_eta adaptive_decay length_penalty early_stopping penalize_newline", Harmless()),
    # Thinking
    ("think thinking enable_thinking reasoning reasoning_effort", Obeyed(spellings.thinking)),
    ("thinking_token_budget thinking_budget_tokens max_thinking_tokens", Obeyed(spellings.thinking_budget)),
    ("reasoning_budget reasoning_budget_tokens thinking_budget", Obeyed(spellings.thinking_budget)),
    ("reasoning_format", Obeyed(spellings.reasoning_format)),
    ("reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags", Refused()),
    ("reasoning_budget_message thinking_forced_open", Refused()),
    ("reasoning_control", Harmless()),
    # Structured output
    ("format", Obeyed(spellings.ollama_format)),
    ("output_format", Obeyed("response_format")),
    ("structured_outputs", Obeyed(spellings.structured_outputs)),
    ("json_schema guided_json", Obeyed(spellings.json_schema)),
    ("regex guided_regex", Obeyed(spellings.regex)),
    ("guided_choice", Obeyed(spellings.choice)),
    ("grammar guided_grammar ebnf", Obeyed(spellings.grammar)),
    ("grammar_lazy grammar_triggers structural_tag", Refused()),
    ("guided_decoding_backend guided_whitespace_pattern grammar_type preserved_tokens", Harmless()),
    # The prompt
    ("messages prompt input system instructions images raw tools tool_choice text output_config", Routed()),
    ("input_prefix input_suffix input_extra n_indent t_max_predict_ms response_fields", Routed()),
    ("functions", Refused(advice="send them as `tools`")),
    ("function_call", Refused(("none", "auto"), "use `tool_choice`")),
    ("chat_template template generation_prompt", Refused(advice="the model's own template is always used")),
    ("documents prompt_embeds mm_processor_kwargs media_io_kwargs image_data chat_format chat_parser", Refused()),
    ("truncate_prompt_tokens", Refused(advice="a prompt is never cut")),
    ("lora", Refused(advice="merge the adapter, and pull the result")),
    # A prompt that doesn't fit gets an error, so nothing is cut behind the client's back.
    ("truncate truncation truncation_side shift transforms context_management n_keep num_keep n_discard", Harmless()),
    # State on the server
    (
        "previous_response_id previous_input_messages conversation thread context container compaction background",
        Refused(advice="nothing is stored, so send the whole conversation"),
    ),
    ("store background_options storage_routing resumption", Harmless()),
    # What only a provider's own servers can do
    ("modalities", Refused((["text"],))),
    ("width height steps", Refused(advice="no model here draws images")),
    ("audio image_config web_search_options plugins mcp_servers moderation safeguards", Refused()),
    ("kv_transfer_params ec_transfer_params", Refused(advice="see `ovserve cluster`")),
    ("max_tool_calls stop_server_tools_when deferred_tools image", Harmless()),
    # More in the reply
    ("return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text return_tokens", Refused()),
    ("return_mm_kwargs return_weight_versions routed_experts_prompt_start enable_response_messages", Refused()),
    ("logprob_token_ids post_sampling_probs _debug_render_only", Refused()),
    (
        "verbose verbosity debug diagnostics timings_per_token return_progress usage include parse_tool_calls",
        Harmless(),
    ),
    ("spaces_between_special_tokens stream_interval sse_ping_interval mm_payload", Harmless()),
    # The exchange, which each route sees to
    ("model name stream stream_options keep_alive options extra_body", Harmless()),
    # Accounts and routing
    ("user user_profile_id workspace_id safety_identifier metadata trace request_id session_id betas", Harmless()),
    ("service_tier speed priority inference_geo billing_policy access_programs server_timeout_minutes", Harmless()),
    ("provider route models fallbacks fallback_credit_token", Harmless()),
    # Speed
    ("cache_control prompt_cache_key prompt_cache_options prompt_cache_retention n_cache_reuse id_slot", Harmless()),
    ("prediction draft_num_predict num_assistant_tokens assistant_confidence_threshold max_ngram_size", Harmless()),
    ("num_ctx num_batch num_gpu main_gpu num_thread use_mmap use_mlock backend_sampling t_max_prompt_ms", Harmless()),
    ("numa f16_kv low_vram logits_all embedding_only vocab_only", Harmless()),
]


def _flattened() -> dict[str, Fate]:
    table: dict[str, Fate] = {}
    for names, fate in _GROUPS:
        for name in names.split():
            table.pop(name, None)  # an option that has a spelling of its own takes its later place
            table[name] = fate
    return table


FIELDS = _flattened()
