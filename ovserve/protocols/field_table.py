"""What becomes of each field that a request to generate may have, on any route.

The fields are those of OpenAI, Anthropic, vLLM, llama.cpp, Ollama, OpenRouter and OVMS. Where two set one option, the
later in the table wins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ovserve.common.request import SamplingParams
from ovserve.protocols import field_aliases
from ovserve.protocols.http import Json


@dataclass(frozen=True)
class Supported:
    """As the field of ours that is named, or as the fields that a function gives."""

    target: str | Callable[[Any], Json]


@dataclass(frozen=True)
class RouteSpecific:
    """Supported by the routes that read it themselves. Elsewhere it is refused, unless it is empty."""


@dataclass(frozen=True)
class Ignored:
    """The reply is the same without it."""


@dataclass(frozen=True)
class Unsupported:
    """Refused, unless it is false or empty, or has one of the `neutral` values, which ask for nothing."""

    neutral: tuple[Any, ...] = ()
    advice: str = ""


Handling = Supported | RouteSpecific | Ignored | Unsupported
TEMPLATE_FIELDS = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt", "parallel_tool_calls")

_GROUPS: list[tuple[str, Handling]] = [
    # Sampling and length
    ("max_tokens_to_sample max_new_tokens num_predict n_predict max_output_tokens", Supported("max_tokens")),
    ("min_new_tokens", Supported("min_tokens")),
    ("n_cmpl", Supported("n")),
    ("stop_sequences", Supported("stop")),
    ("repeat_penalty", Supported("repetition_penalty")),
    ("repeat_last_n repetition_penalty_range", Supported("repetition_window")),
    ("n_probs", Supported("logprobs")),
    *((name, Supported(name)) for name in (*SamplingParams.__struct_fields__, *TEMPLATE_FIELDS, "top_logprobs")),
    ("max_completion_tokens", Supported("max_tokens")),
    ("logit_bias", Supported(field_aliases.logit_bias)),
    ("samplers", Supported(field_aliases.samplers)),
    ("do_sample", Supported(field_aliases.do_sample)),
    ("cache_prompt", Supported(field_aliases.cache_prompt)),
    ("typical_p tfs_z", Unsupported((1,))),
    ("top_a dry_multiplier xtc_probability mirostat dynatemp_range smoothing_factor", Unsupported()),
    ("top_n_sigma adaptive_target", Unsupported((-1,))),
    ("min_keep best_of num_beams", Unsupported((1,))),
    ("use_beam_search no_repeat_ngram_size allowed_token_ids logits_processors repetition_detection", Unsupported()),
    ("watermarking vllm_xargs", Unsupported()),
    # They only tune a sampler that is refused when it is on.
    (
        "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold dynatemp_exponent",
        Ignored(),
    ),
    ("mirostat_tau mirostat_eta adaptive_decay length_penalty early_stopping penalize_newline", Ignored()),
    # Thinking
    ("think thinking enable_thinking reasoning reasoning_effort", Supported(field_aliases.thinking)),
    ("thinking_token_budget thinking_budget_tokens max_thinking_tokens", Supported(field_aliases.thinking_budget)),
    ("reasoning_budget reasoning_budget_tokens thinking_budget", Supported(field_aliases.thinking_budget)),
    ("reasoning_format", Supported(field_aliases.reasoning_format)),
    ("reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags", Unsupported()),
    ("reasoning_budget_message thinking_forced_open", Unsupported()),
    ("reasoning_control", Ignored()),
    # Structured output
    ("format", Supported(field_aliases.ollama_format)),
    ("output_format", Supported("response_format")),
    ("structured_outputs", Supported(field_aliases.structured_outputs)),
    ("json_schema guided_json", Supported(field_aliases.json_schema)),
    ("regex guided_regex", Supported(field_aliases.regex)),
    ("guided_choice", Supported(field_aliases.choice)),
    ("grammar guided_grammar ebnf", Supported(field_aliases.grammar)),
    ("grammar_lazy grammar_triggers structural_tag", Unsupported()),
    ("guided_decoding_backend guided_whitespace_pattern grammar_type preserved_tokens", Ignored()),
    # The prompt
    ("messages prompt input system instructions images raw tools tool_choice text output_config", RouteSpecific()),
    ("input_prefix input_suffix input_extra n_indent t_max_predict_ms response_fields", RouteSpecific()),
    ("functions", Unsupported(advice="send them as `tools`")),
    ("function_call", Unsupported(("none", "auto"), "use `tool_choice`")),
    ("chat_template template generation_prompt", Unsupported(advice="the model's own template is always used")),
    ("documents prompt_embeds mm_processor_kwargs media_io_kwargs image_data chat_format chat_parser", Unsupported()),
    ("truncate_prompt_tokens", Unsupported(advice="a prompt is never cut")),
    ("lora", Unsupported(advice="merge the adapter, and pull the result")),
    # A prompt that doesn't fit gets an error, so nothing is cut behind the client's back.
    ("truncate truncation truncation_side shift transforms context_management n_keep num_keep n_discard", Ignored()),
    # State on the server
    (
        "previous_response_id previous_input_messages conversation thread context container compaction background",
        Unsupported(advice="nothing is stored, so send the whole conversation"),
    ),
    ("store background_options storage_routing resumption", Ignored()),
    # What only a provider's own servers can do
    ("modalities", Unsupported((["text"],))),
    ("width height steps", Unsupported(advice="no model here draws images")),
    ("audio image_config web_search_options plugins mcp_servers moderation safeguards", Unsupported()),
    ("kv_transfer_params ec_transfer_params", Unsupported(advice="see `ovserve cluster`")),
    ("max_tool_calls stop_server_tools_when deferred_tools image", Ignored()),
    # More in the reply
    (
        "return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text return_tokens",
        Unsupported(),
    ),
    ("return_mm_kwargs return_weight_versions routed_experts_prompt_start enable_response_messages", Unsupported()),
    ("logprob_token_ids post_sampling_probs _debug_render_only", Unsupported()),
    (
        "verbose verbosity debug diagnostics timings_per_token return_progress usage include parse_tool_calls",
        Ignored(),
    ),
    ("spaces_between_special_tokens stream_interval sse_ping_interval mm_payload", Ignored()),
    # The exchange, which each route sees to
    ("model name stream stream_options keep_alive options extra_body", Ignored()),
    # Accounts and routing
    ("user user_profile_id workspace_id safety_identifier metadata trace request_id session_id betas", Ignored()),
    ("service_tier speed priority inference_geo billing_policy access_programs server_timeout_minutes", Ignored()),
    ("provider route models fallbacks fallback_credit_token", Ignored()),
    # Speed
    ("cache_control prompt_cache_key prompt_cache_options prompt_cache_retention n_cache_reuse id_slot", Ignored()),
    ("prediction draft_num_predict num_assistant_tokens assistant_confidence_threshold max_ngram_size", Ignored()),
    ("num_ctx num_batch num_gpu main_gpu num_thread use_mmap use_mlock backend_sampling t_max_prompt_ms", Ignored()),
    ("numa f16_kv low_vram logits_all embedding_only vocab_only", Ignored()),
]


def _flattened() -> dict[str, Handling]:
    table: dict[str, Handling] = {}
    for names, handling in _GROUPS:
        for name in names.split():
            table.pop(name, None)  # an option that has a spelling of its own takes its later place
            table[name] = handling
    return table


FIELDS = _flattened()
