"""The settings that every family's `config.json` has."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.hf_config.rope import read_rope
from ovserve.graphs.specs import FULL_ATTENTION, Attention, Layer, Mlp, Rope

Size = Annotated[int, Meta(gt=0)]
A = TypeVar("A", bound=Architecture)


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
    rope_theta: float = 10_000.0
    partial_rotary_factor: float = 1.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None

    def attention(self, window: int | None = None, *, qk_norm: bool = False, gated: bool = False) -> Attention:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        if heads % kv_heads:
            raise ModelError(f"config.json gives {heads} query heads, which {kv_heads} key heads don't divide.")
        rope, context = self._rope()
        window = window if window and window < context else FULL_ATTENTION
        return Attention(heads, kv_heads, self._head_size, rope, window, qk_norm=qk_norm, gated=gated)

    def mlp(self) -> Mlp:
        if self.hidden_act not in ("silu", "swish"):
            raise ModelError(f"The activation '{self.hidden_act}' is not supported.")
        return Mlp(self.intermediate_size)

    def build(self, family: type[A], layers: Sequence[Layer]) -> A:
        return family(
            vocabulary=self.vocab_size,
            hidden=self.hidden_size,
            layers=tuple(layers),
            epsilon=self.rms_norm_eps,
            context=self._rope()[1],
            tied=self.tie_word_embeddings,
            biased=("q_proj", "k_proj", "v_proj", "output_gate", "o_proj") * self.attention_bias
            + ("gate_proj", "up_proj", "down_proj") * self.mlp_bias,
        )

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _rope(self) -> tuple[Rope, int]:
        settings = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        settings |= (self.rope_parameters or {}) | (self.rope_scaling or {})
        return read_rope(settings, self._head_size, self.max_position_embeddings)
