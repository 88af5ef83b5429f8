"""The parts that a family may have beside its decoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from ovserve.common.manifest import ImageSettings
from ovserve.graphs.net import Net
from ovserve.graphs.specs import Layer
from ovserve.graphs.weights import Weights

if TYPE_CHECKING:  # listing models doesn't load OpenVINO
    from ovserve.graphs.forms.graph import GraphForm
    from ovserve.graphs.runtime import ov

T = TypeVar("T")
# The names of their stages, and the prefixes of their weights' names.
VISION, MTP = "vision", "mtp"
# Drafts are chosen among these. A tokenizer numbers its merges by frequency, so they are the commonest.
FREQUENT_TOKENS = 32_768


@dataclass(frozen=True)
class Mtp(ABC):
    """A multi-token prediction head: one more layer, which drafts tokens for speculative decoding."""

    layer: Layer

    @abstractmethod
    def input(self, net: Net[T], final: T, embedded: T) -> T:
        """The layer's residual stream, from a token's final state and the next token's embedding."""

    @abstractmethod
    def keys_and_values(self, net: Net[T], hidden: T) -> tuple[T, T]:
        """All that prefill needs of the layer."""


class Vision(ABC):
    """A vision tower, which makes a row of features for each token of an image."""

    image_settings: ClassVar[ImageSettings]  # for a checkpoint that gives none
    exported_graphs: ClassVar[tuple[str, ...]]  # the files of it that optimum-intel writes
    placeholder: int  # the token that an image's features replace

    @property
    @abstractmethod
    def token_side(self) -> int:
        """In pixels."""

    @abstractmethod
    def inputs(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Those of its graph, from a normalised image, [height, width, 3]."""

    @abstractmethod
    def graph(self, weights: Weights, form: "GraphForm", out_width: int) -> "ov.Output":
        """The features, [tokens, out_width]."""

    @abstractmethod
    def join_export(self, graphs: list["ov.Model"]) -> "ov.Model":
        """One graph with the inputs of our own, from the `exported_graphs`."""

    @abstractmethod
    def operations(self, tokens: int) -> int:
        """The multiplications and additions for one image."""

    @abstractmethod
    def memory(self, pixels: int) -> int:
        """The bytes of its weights as OpenVINO holds them, and of its activations for an image of this size."""
