"""The stages that a model is stored, placed and loaded in, and the weights that each holds."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.extras import MTP
from ovserve.graphs.forms.form import Form
from ovserve.graphs.specs import Layer
from ovserve.graphs.weights import Matrix, Tensor, Weights

T = TypeVar("T")

# Loading holds one stage twice, and on a GPU each stage has scratch memory of its own.
_STAGE_WEIGHTS = 1280 << 20
_MAX_STAGE_LAYERS = 4


@dataclass(frozen=True)
class Stage:
    """Some layers, or with none the head."""

    layers: range = range(0)

    @property
    def name(self) -> str:
        return f"layers_{self.layers.start:03}" if self.layers else "head"

    def build(self, model: Architecture, weights: Weights, form: Form[T], hidden: T) -> dict[str, T]:
        """The stage's outputs by name."""
        net = model.net(weights, form)
        if not self.layers:  # the stored format calls the logits "scores"
            return dict(zip(("final", "scores"), model.head(net, hidden), strict=True))
        hidden = hidden if self.layers.start else model.embed(net, hidden)
        for index in self.layers:
            hidden = model.block(net, hidden, f"layers.{index}", index)
        return {"next_hidden": hidden}

    def specs(self, model: Architecture) -> list[Layer]:
        return [model.layer(index) for index in self.layers]

    def inventory(self, model: Architecture, weights: Weights) -> list[Matrix | Tensor]:
        recorder = Recorder(weights)
        self.build(model, recorder, cast(Form[None], _NoForm()), None)
        return recorder.asked


class MtpStage(Stage):
    """The MTP head. Its `hidden` is the model's final state."""

    @property
    def name(self) -> str:
        return MTP

    def build(self, model: Architecture, weights: Weights, form: Form[T], hidden: T) -> dict[str, T]:
        assert model.mtp
        net = model.net(weights, form)
        hidden = model.block(net, model.mtp.input(net, hidden, form.embedded), f"{MTP}.layers.0", len(model.layers))
        return {"final": net.norm(hidden, f"{MTP}.norm")}

    def specs(self, model: Architecture) -> list[Layer]:
        return [model.layer(len(model.layers))]


def split_layers(model: Architecture) -> list[tuple[int, int]]:
    """The first layer of each stage, and the one after its last."""
    inner = max(layer.feed_forward.width * (layer.experts.count if layer.experts else 1) for layer in model.layers)
    step = max(1, min(_MAX_STAGE_LAYERS, _STAGE_WEIGHTS // (model.hidden * (3 * inner + 4 * model.hidden))))
    return [(first, min(first + step, len(model.layers))) for first in range(0, len(model.layers), step)]


def stages_of(spans: list[tuple[int, int]]) -> list[Stage]:
    return [*(Stage(range(*span)) for span in spans), Stage()]


class Recorder:
    """Notes the weights that a graph asks for."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.asked: list[Matrix | Tensor] = []

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        self.asked.append(matrix := self._weights.matrix(name, rows, columns))
        return matrix

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.asked.append(tensor := self._weights.floats(name, shape))
        return tensor


class _NoForm:
    """Every op does nothing."""

    def __getattr__(self, _operation: str) -> Any:
        return lambda *_arguments, **_options: None
