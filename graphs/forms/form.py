"""The operations that families are written in."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from ovserve.graphs.specs import ActivationName, Attention, DeltaNet, Experts, Rope
from ovserve.graphs.weights import Matrix, Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DeltaNetWeights:
    convolution: Tensor  # [channels, 1, taps]
    decay_rate: Tensor  # -exp(A_log)
    decay_bias: Tensor
    gain: Tensor


@dataclass(frozen=True)
class ExpertWeights:
    gate: Matrix
    up: Matrix
    down: Matrix


class ModelShape(Protocol):
    """What a form needs to know of a model as a whole."""

    @property
    def hidden(self) -> int: ...

    @property
    def epsilon(self) -> float: ...

    @property
    def ropes(self) -> tuple[Rope, ...]: ...


class Form(Protocol[T]):
    """Builds one form of a model. Every `T` is an activation of shape [tokens, width].

    `linear`, `experts` and `rms_norm` leave `x` as it was; the others may work in place.
    """

    @property
    def embedded(self) -> T:
        """The MTP head's second input: the embedding of the token after each."""

    def linear(self, x: T, matrix: Matrix, residual: T | None) -> T:
        """x @ matrix.T, added to the residual stream if that is given."""

    def experts(self, x: T, logits: T, weights: ExpertWeights, spec: Experts, residual: T) -> T:
        """Add the mixture of the experts that the router's logits choose to the residual stream."""

    def cleared(self, residual: T) -> T | None:
        """The residual stream, to be started again from nothing."""

    def end_block(self) -> None:
        """Of the activations so far, only the residual stream is used again."""

    def add(self, x: T, other: T) -> T:
        """If one of the two is the residual stream, it must be `x`."""

    def add_bias(self, x: T, bias: Tensor) -> T: ...

    def scale(self, x: T, factors: Tensor | float) -> T:
        """By one number, or by one for each column."""

    def rms_norm(self, x: T, gain: Tensor) -> T:
        """Normalise each run of `len(gain)` columns."""

    def rotate(self, x: T, spec: Attention) -> T:
        """Apply RoPE to each attention head."""

    def gate(self, x: T, gates: T, activation: ActivationName) -> T:
        """x * activation(gates). One gate may serve a whole row."""

    def attention(self, queries: T, keys: T, values: T, spec: Attention, layer: int) -> T: ...

    def delta_net(self, qkv: T, z: T, a: T, b: T, weights: DeltaNetWeights, spec: DeltaNet, layer: int) -> T:
        """The block between its projections. `a` sets the decay of the state, and `b` the strength of a write."""
