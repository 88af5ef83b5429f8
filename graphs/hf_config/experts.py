"""The settings of a mixture of experts."""

from dataclasses import replace
from typing import Any

from msgspec import Struct, convert

from ovserve.errors import ModelError
from ovserve.graphs.hf_config.decoder import A, Size
from ovserve.graphs.specs import Experts

# The kernels read experts in place, so they can't pad them to whole panels.
_WIDTH_MULTIPLE = 32


class _Config(Struct):
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: int = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None


def with_experts(dense: A, settings: dict[str, Any]) -> A:
    # transformers 5 may save the count under another name.
    config = convert({"num_experts": settings.get("num_local_experts")} | settings, _Config)
    if config.moe_intermediate_size % _WIDTH_MULTIPLE or dense.hidden % _WIDTH_MULTIPLE:
        raise ModelError(f"Experts are supported only with widths that are multiples of {_WIDTH_MULTIPLE}.")
    if config.num_experts_per_tok > config.num_experts:
        raise ModelError("config.json gives each token more experts than there are.")
    experts = Experts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
        config.shared_expert_intermediate_size,
    )
    sparse = {*range(config.decoder_sparse_step - 1, len(dense.layers), config.decoder_sparse_step)}
    sparse -= {*(config.mlp_only_layers or ())}
    return replace(
        dense,
        layers=tuple(replace(x, feed_forward=experts) if n in sparse else x for n, x in enumerate(dense.layers)),
        mtp=dense.mtp and replace(dense.mtp, layer=replace(dense.mtp.layer, feed_forward=experts)),
    )
