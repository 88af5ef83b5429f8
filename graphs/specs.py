"""What each layer is made of. Forms build their ops from these, and caches and plans are sized from them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

ActivationName = Literal["silu", "sigmoid", "gelu_tanh"]
FULL_ATTENTION = 0  # as a window


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians for each position, one for each pair that turns
    gain: float = 1.0
    axes: tuple[int, ...] = ()  # M-RoPE: which of a token's three positions turns each pair

    @property
    def pairs(self) -> int:
        return len(self.frequencies)

    def angles(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines, [tokens, pairs]. A device's float16 can't hold a position above 2,048."""
        turns = positions[list(self.axes or [0])].T.astype(np.float32, order="C")
        radians = turns * np.array(self.frequencies, np.float32)
        return np.cos(radians) * self.gain, np.sin(radians) * self.gain


@dataclass(frozen=True)
class Attention:
    """Its cache is KV blocks. With a sliding window, those that have left the window are freed."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int = FULL_ATTENTION  # how many tokens a query sees, its own among them
    scale: float | None = None  # of the scores, instead of head_size ** -0.5
    qk_norm: bool = False
    gated: bool = False  # a sigmoid gate on its output

    @property
    def kind(self) -> str:
        return "sliding_attention" if self.window else "full_attention"

    @property
    def group(self) -> int:
        """The query heads of each KV head."""
        return self.heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. Its cache is one slot of recurrent state for each sequence."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution

    @property
    def kind(self) -> str:
        return "linear_attention"

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: ActivationName = "silu"


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    renormalise: bool = True  # the chosen experts' weights sum to 1
    shared_width: int = 0


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    feed_forward: Mlp | Experts

    @property
    def attention(self) -> Attention | None:
        return self.mixer if isinstance(self.mixer, Attention) else None

    @property
    def delta_net(self) -> DeltaNet | None:
        return self.mixer if isinstance(self.mixer, DeltaNet) else None

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None
