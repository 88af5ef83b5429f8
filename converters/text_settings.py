"""What a checkpoint says about its prompts: special tokens, the chat template, images and sampling defaults."""

from typing import Any

import msgspec

from ovserve.common.manifest import CONFIG, TEMPLATE, TOKENIZER_JSON, AddedToken, ImageSettings, Vocabulary
from ovserve.common.sampling import Sampling
from ovserve.converters.source import Source
from ovserve.converters.tokenizer import steps
from ovserve.errors import ModelError

UNSTATED_CONTEXT = 2048
# Configs often name only one of the tokens that end a reply.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TEMPLATE_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def read_vocabulary(source: Source) -> Vocabulary:
    tokenizer = source.read_json(TOKENIZER_JSON)
    settings = source.read_json("tokenizer_config.json", optional=True)
    config = source.read_json(CONFIG)
    try:
        added = [AddedToken(token["id"], token["content"], token["special"]) for token in tokenizer["added_tokens"]]
        size = max([len(tokenizer["model"]["vocab"]), *(token.id + 1 for token in added)])
        composes = any(step["type"] == "NFC" for step in steps(tokenizer, "normalizer"))
        prefix = _prompt_prefix(tokenizer.get("post_processor") or {})
    except (KeyError, TypeError) as error:
        raise ModelError(f"{TOKENIZER_JSON} of {source.name} is not a tokenizer's definition.") from error

    variables = {name: _token_text(settings[name]) for name in _TEMPLATE_TOKENS if settings.get(name)}
    ends = {token.id for token in added if token.text in (*_END_TOKENS, variables.get("eos_token"))}
    for holder in (config, config.get("text_config", {}), source.read_json("generation_config.json", optional=True)):
        named = holder.get("eos_token_id")
        ends.update(token for token in (named if isinstance(named, list) else [named]) if isinstance(token, int))
    return Vocabulary(size, added, prefix, sorted(ends), composes, variables)


def read_template(source: Source) -> str | None:
    if source.has(TEMPLATE):
        return source.read_text(TEMPLATE)
    template = source.read_json("tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template


def read_sampling(source: Source) -> dict[str, int | float]:
    generation = source.read_json("generation_config.json", optional=True)
    sampling = {name: generation[name] for name in Sampling.__struct_fields__ if generation.get(name) is not None}
    try:
        msgspec.convert(sampling, Sampling)
    except msgspec.ValidationError as error:
        raise ModelError(f"generation_config.json of {source.name} is not valid: {error}.") from error
    return sampling | {"temperature": 0.0} if generation.get("do_sample") is False else sampling


def read_context_length(config: dict[str, Any]) -> int | None:
    config = config | (config.get("text_config") or {})
    return next(filter(None, map(config.get, _CONTEXT_KEYS)), None)


def read_image_settings(source: Source, defaults: ImageSettings) -> ImageSettings:
    """The file's sizes are named as edges, but they are areas."""
    config = source.read_json("processor_config.json", optional=True).get("image_processor") or {}
    config = source.read_json("preprocessor_config.json", optional=True) | config
    size = config.get("size") or {}
    fields = {
        "min_pixels": config.get("min_pixels") or size.get("shortest_edge", defaults.min_pixels),
        "max_pixels": config.get("max_pixels") or size.get("longest_edge", defaults.max_pixels),
        "mean": config.get("image_mean", defaults.mean),
        "deviation": config.get("image_std", defaults.deviation),
    }
    try:
        return msgspec.convert(fields, ImageSettings)
    except msgspec.ValidationError as error:
        raise ModelError(f"preprocessor_config.json of {source.name} is not valid: {error}.") from error


def _token_text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _prompt_prefix(processor: dict[str, Any]) -> list[int]:
    prefix = [token for inner in processor.get("processors", []) for token in _prompt_prefix(inner)]
    for piece in processor.get("single", []):
        if "SpecialToken" not in piece:
            break
        prefix += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return prefix
