"""The operations that the decoder is written in."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from ovserve.graphs.weights import Matrix, Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DeltaNetWeights:
    convolution: Tensor  # [channels, 1, taps]
    decay_rate: Tensor  # -exp(A_log)
    decay_bias: Tensor
    gain: Tensor


class Form(Protocol[T]):
    """Builds one form of a model. Every `T` is an activation of shape [tokens, width].

    Only `linear` and `rms_norm` leave their inputs as they were; the others may work in place.
    """

    def linear(self, x: T, matrix: Matrix, residual: T | None) -> T:
        """x @ matrix.T. A residual is added to it, and ends a block: only the result is used afterwards."""

    def add_bias(self, x: T, bias: Tensor) -> T: ...

    def rms_norm(self, x: T, gain: Tensor) -> T:
        """Normalise each run of `len(gain)` columns."""

    def rotate(self, x: T) -> T:
        """Apply RoPE to each attention head."""

    def gate(self, x: T, gates: T, *, silu: bool) -> T:
        """x * silu(gates), or x * sigmoid(gates)."""

    def attention(self, queries: T, keys: T, values: T, layer: int) -> T: ...

    def delta_net(self, qkv: T, z: T, rates: T, weights: DeltaNetWeights, layer: int) -> T:
        """The block between its projections. `rates` holds the decay inputs `a`, then the write inputs `b`."""
