"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any, Literal, Self

from msgspec import convert

from ovserve.graphs.families.llama import Llama
from ovserve.graphs.hf_config.decoder import DecoderConfig, Size
from ovserve.graphs.specs import Layer


class Qwen2Config(DecoderConfig, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the first layer that has the window
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def windows(self) -> list[int | None]:
        sliding = [kind == "sliding_attention" for kind in self.layer_types or ()]
        return [
            self.sliding_window
            if self.use_sliding_window and (sliding[index] if sliding else index >= self.max_window_layers)
            else None
            for index in range(self.num_hidden_layers)
        ]


class Qwen2(Llama):
    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        sizes = convert(config, Qwen2Config)
        model = sizes.build(cls, [Layer(sizes.attention(window), sizes.mlp()) for window in sizes.windows()])
        return replace(model, biased=("q_proj", "k_proj", "v_proj"))
