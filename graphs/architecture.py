"""What a family defines. An instance is one model of the family, as its `config.json` describes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from ovserve.graphs.extras import Mtp, Vision
from ovserve.graphs.forms.form import Form
from ovserve.graphs.net import Net
from ovserve.graphs.specs import Layer, Rope
from ovserve.graphs.weights import Weights

T = TypeVar("T")
SamplingDefaults = Mapping[str, int | float]


@dataclass(frozen=True)
class Location:
    """Where a checkpoint keeps one of our weights."""

    key: str  # without the prefix that the checkpoint gives its layers
    shape: tuple[int, ...]  # of that tensor
    rows: list[range] | None = None  # in our order, if the tensor holds other weights too
    first_column: int = 0
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray  # makes a small weight of the stored values


class RerankPrompt(NamedTuple):
    """How a decoder was trained to judge a document: it answers with one of two words."""

    opening: str
    query: str  # has {} for the user's query; the document follows it
    closing: str
    answers: tuple[str, str]  # the second means that the document is relevant


@dataclass(frozen=True)
class Architecture(ABC):
    # Whether optimum-intel's exports have the block that `converters/adoption` matches. Others run on openvino-genai.
    adopts_exports: ClassVar[bool] = False
    # By part ("vision" or "mtp"), endings of keys that only that part's root has in a checkpoint.
    root_markers: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    rerank_prompt: ClassVar[RerankPrompt | None] = None

    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    epsilon: float
    context: int
    tied: bool
    biased: tuple[str, ...] = ()  # the projections that have a bias
    vision: Vision | None = None
    mtp: Mtp | None = None  # by its config; a fine-tune may lack the weights

    @classmethod
    @abstractmethod
    def read(cls, config: dict[str, Any]) -> Self: ...

    @classmethod
    def sampling(cls, config: Mapping[str, Any], *, thinking: bool) -> SamplingDefaults | None:
        """What the family's makers recommend, for a checkpoint that gives no sampling settings of its own."""
        return None

    def embed(self, net: Net[T], hidden: T) -> T:
        """Whatever comes between the embeddings and the first layer."""
        return hidden

    @abstractmethod
    def block(self, net: Net[T], hidden: T, name: str, index: int) -> T:
        """The residual stream after layer `index`, whose weights' names start with `name`."""

    def head(self, net: Net[T], hidden: T) -> tuple[T, T]:
        """The final hidden state, and the logits."""
        final = net.norm(hidden, "norm")
        return final, net.linear(final, "head", self.vocabulary, self.hidden)

    def locate(self, name: str, shape: tuple[int, ...]) -> Location:
        """The embeddings, the head and routed experts lie as transformers keeps them, so no family says where."""
        return Location(name if name.endswith("bias") else f"{name}.weight", shape)

    def net(self, weights: Weights, form: Form[T]) -> Net[T]:
        return Net(weights, form, self.hidden, self.biased)

    def layer(self, index: int) -> Layer:
        return self.every_layer[index]

    @cached_property
    def every_layer(self) -> tuple[Layer, ...]:
        """The MTP head's comes after the model's own."""
        return (*self.layers, self.mtp.layer) if self.mtp else self.layers

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """Each different one, in the order of the layers."""
        return tuple(dict.fromkeys(layer.attention.rope for layer in self.every_layer if layer.attention))
