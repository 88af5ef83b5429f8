"""Qwen3 and Qwen3-MoE: Llama's block, with norms on the queries and keys."""

from typing import Any, Self

from msgspec import convert

from ovserve.graphs.architecture import RerankPrompt
from ovserve.graphs.families.llama import Llama
from ovserve.graphs.families.qwen2 import Qwen2Config
from ovserve.graphs.hf_config.experts import with_experts
from ovserve.graphs.specs import Layer


class Qwen3(Llama):
    # What Qwen3-Reranker was trained on, from its model card.
    rerank_prompt = RerankPrompt(
        opening=(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        ),
        query=(
            "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
            "<Query>: {}\n<Document>:"
        ),
        closing="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        answers=("no", "yes"),
    )

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        sizes = convert(config, Qwen2Config)
        layers = [Layer(sizes.attention(window, qk_norm=True), sizes.mlp()) for window in sizes.windows()]
        return sizes.build(cls, layers)


class Qwen3Moe(Qwen3):
    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        # If it has a window, every layer does.
        return with_experts(super().read(config | {"max_window_layers": 0, "layer_types": None}), config)
