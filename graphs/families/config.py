"""The settings that every family's `config.json` has."""

from typing import Any

from msgspec import Struct

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture, Attention, LayerKind, Size
from ovserve.graphs.families.rope import read_rope


class DecoderConfig(Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    intermediate_size: int = 0
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    rope_theta: float = 10_000.0
    partial_rotary_factor: float = 1.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None

    def architecture(self, *, normalised: bool = False, gated: bool = False) -> Architecture:
        """A decoder whose layers all use attention."""
        if self.hidden_act not in ("silu", "swish"):
            raise ModelError(f"The activation '{self.hidden_act}' is not supported.")
        if self.use_sliding_window:
            raise ModelError("Sliding-window attention is not supported; use --engine genai.")
        heads, key_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        if heads % key_heads:
            raise ModelError(f"config.json gives {heads} query heads, which {key_heads} key heads don't divide.")
        size = self.head_dim or self.hidden_size // heads
        rope = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        rope |= (self.rope_parameters or {}) | (self.rope_scaling or {})
        frequencies, gain, context = read_rope(rope, size, self.max_position_embeddings)
        kind: LayerKind = "full_attention"
        return Architecture(
            vocabulary=self.vocab_size,
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            layers=(kind,) * self.num_hidden_layers,
            epsilon=self.rms_norm_eps,
            context=context,
            tied=self.tie_word_embeddings,
            attention=Attention(heads, key_heads, size, frequencies, gain, normalised, gated),
            biased=("q_proj", "k_proj", "v_proj", "output_gate", "o_proj") * self.attention_bias
            + ("gate_proj", "up_proj", "down_proj") * self.mlp_bias,
        )
