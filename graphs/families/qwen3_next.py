"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, but for how a checkpoint joins DeltaNet's projections."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

from ovserve.graphs.architecture import Location, SamplingDefaults
from ovserve.graphs.families.qwen3_5 import Qwen35
from ovserve.graphs.hf_config.experts import with_experts

# For each of our projections, the checkpoint's, and which of its parts make ours.
_JOINED = {
    "in_proj_qkv": ("in_proj_qkvz", (0, 1, 2)),
    "in_proj_z": ("in_proj_qkvz", (3,)),
    "in_proj_b": ("in_proj_ba", (0,)),
    "in_proj_a": ("in_proj_ba", (1,)),
}


class Qwen3Next(Qwen35):
    adopts_exports = False  # they have the joined projections

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        interval, count = config.get("full_attention_interval", 4), config.get("num_hidden_layers", 0)
        kinds = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
        # Its config doesn't say whether it has an MTP head, so the tensors decide.
        given = {"layer_types": config.get("layer_types") or kinds, "mtp_num_hidden_layers": 1}
        return with_experts(super().read(config | given), {"norm_topk_prob": True} | config)

    @classmethod
    def sampling(cls, config: Mapping[str, Any], *, thinking: bool) -> SamplingDefaults | None:
        return None  # its checkpoints give their own

    def locate(self, name: str, shape: tuple[int, ...]) -> Location:
        module, _, leaf = name.rpartition(".")
        if leaf not in _JOINED:
            return super().locate(name, shape)
        (joined, wanted), spec = _JOINED[leaf], next(layer.delta_net for layer in self.layers if layer.delta_net)
        # Each key head has its share of every part, one after another.
        values = spec.value_heads // spec.key_heads
        sizes = [values] * 2 if joined == "in_proj_ba" else [spec.key_size] * 2 + [values * spec.value_size] * 2
        parts, each = list(pairwise(accumulate(sizes, initial=0))), sum(sizes)
        heads = range(0, spec.key_heads * each, each)
        rows = [range(head + parts[part][0], head + parts[part][1]) for part in wanted for head in heads]
        return Location(f"{module}.{joined}.weight", (spec.key_heads * each, shape[1]), rows)
