"""Configs of small models whose layers have different specs."""

WINDOW = 48
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 2048}

# The first layer has full attention, and the second a window.
MIXED = _SMALL | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
EXAMPLE = _SMALL | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 16,
    "per_layer_config": {1: {"head_dim": 32, "num_key_value_heads": 1}},
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10_000.0},
    },
}
MISTRAL = _SMALL | {"model_type": "mistral", "sliding_window": WINDOW}
MINISTRAL = MISTRAL | {
    "model_type": "ministral",
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
QWEN3_NEXT = _SMALL | {"model_type": "qwen3_next", "head_dim": 32, "full_attention_interval": 2}
QWEN3_NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN3_NEXT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
QWEN3_NEXT |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN3_NEXT |= {"shared_expert_intermediate_size": 64}
