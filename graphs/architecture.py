"""The sizes and switches that tell one decoder from another."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

Size = Annotated[int, Meta(gt=0)]
LayerKind = Literal["full_attention", "linear_attention"]


class Attention(Struct, frozen=True):
    heads: Size
    key_heads: Size
    size: Size
    frequencies: tuple[float, ...]  # radians for each position, one for each pair that RoPE turns
    rotary_gain: float = 1.0
    normalised: bool = False  # queries and keys have an RMS norm
    gated: bool = False
    axes: tuple[int, ...] = ()  # M-RoPE: which of a token's three positions turns each pair

    def angles(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines, [tokens, pairs]. A device's float16 can't hold a position above 2,048."""
        radians = positions[list(self.axes or [0])].T.astype(np.float32, order="C") * np.array(
            self.frequencies, np.float32
        )
        return np.cos(radians) * self.rotary_gain, np.sin(radians) * self.rotary_gain


class DeltaNet(Struct, frozen=True):
    key_heads: Size
    value_heads: Size
    key_size: Size
    value_size: Size
    taps: Size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


class Experts(Struct, frozen=True):
    count: Size
    top: Size  # how many each token uses
    width: Size
    layers: frozenset[int]  # the others have a dense MLP
    renormalise: bool = True  # the chosen experts' weights sum to 1
    shared_width: int = 0


class Vision(Struct, frozen=True):
    depth: Size
    width: Size
    inner: Size
    heads: Size
    patch: Size  # pixels on a side
    frames: Size  # of video in a patch
    merge: Size  # patches on a token's side
    table_side: Size
    placeholder: int  # the token that an image's features replace

    @property
    def token_side(self) -> int:
        return self.patch * self.merge


class Architecture(Struct, frozen=True):
    vocabulary: Size
    hidden: Size
    intermediate: int
    layers: tuple[LayerKind, ...]
    epsilon: float
    context: Size
    tied: bool
    attention: Attention
    delta_net: DeltaNet | None = None
    experts: Experts | None = None
    vision: Vision | None = None
    has_mtp: bool = False  # by its config; a fine-tune may lack the weights
    biased: tuple[str, ...] = ()  # the projections that have a bias
    zero_centred_norms: bool = False  # the checkpoint's norms scale by 1 + weight

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers
