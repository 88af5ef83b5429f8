"""Llama, Qwen2 and Qwen3: attention in every layer."""

from typing import Any

from msgspec import convert, structs

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.families.config import DecoderConfig


def read_llama(config: dict[str, Any]) -> Architecture:
    return convert(config, DecoderConfig).architecture("llama")


def read_qwen2(config: dict[str, Any]) -> Architecture:
    return structs.replace(convert(config, DecoderConfig).architecture("qwen2"), biased=("q_proj", "k_proj", "v_proj"))


def read_qwen3(config: dict[str, Any]) -> Architecture:
    return convert(config, DecoderConfig).architecture("qwen3", normalised=True)
