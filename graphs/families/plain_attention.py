"""Llama, Qwen2, Qwen3 and Qwen3-MoE: attention in every layer."""

from typing import Any

from msgspec import convert, structs

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.families.config import DecoderConfig
from ovserve.graphs.families.experts import with_experts


def read_llama(config: dict[str, Any]) -> Architecture:
    return convert(config, DecoderConfig).architecture()


def read_qwen2(config: dict[str, Any]) -> Architecture:
    return structs.replace(convert(config, DecoderConfig).architecture(), biased=("q_proj", "k_proj", "v_proj"))


def read_qwen3(config: dict[str, Any]) -> Architecture:
    return convert(config, DecoderConfig).architecture(normalised=True)


def read_qwen3_moe(config: dict[str, Any]) -> Architecture:
    return with_experts(read_qwen3(config), config)
