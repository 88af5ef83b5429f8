"""The bytes of each stage, from a stored model or from a config and a recipe alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ovserve.common.manifest import CONFIG
from ovserve.converters.recipe import DEFAULT_PRECISION, RecipeOutline, load_recipe, precisions, rescoring_stage
from ovserve.converters.source import Source
from ovserve.engine.image_encoder import FEATURE_CACHE_BYTES
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.extras import FREQUENT_TOKENS, MTP
from ovserve.graphs.families import read_architecture
from ovserve.graphs.forms.fused_experts import is_fusable
from ovserve.graphs.specs import Attention, DeltaNet, Layer
from ovserve.graphs.stages import MtpStage, Stage, split_layers, stages_of
from ovserve.graphs.weights import Matrix, Weights, is_routed

_INDEX_BYTES_FOR_A_TOKEN = 1310  # measured on a vocabulary of 248,000


@dataclass(frozen=True)
class StageSize:
    stage: Stage
    kind: str  # stages of one kind compile to the same ops
    dense: int
    experts: int
    largest: int  # tensor
    fusable: bool  # its experts are in a form that the GPU's fused op runs
    widest: int  # activation, in values for a token
    chosen_expert_values: int  # in one projection of the experts of one token
    layers: tuple[Layer, ...] = field(compare=False)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def delta_nets(self) -> list[DeltaNet]:
        return [layer.delta_net for layer in self.layers if layer.delta_net]


@dataclass(frozen=True)
class ModelSize:
    model: Architecture
    stages: list[StageSize]
    tables: int  # embeddings, which always stay in their mapped files
    mtp: StageSize | None = None  # with its copy of the commonest tokens' rows

    def vision_bytes(self, pixels: int) -> int:
        """What images add: the tower, and the features that are kept."""
        return FEATURE_CACHE_BYTES + self.model.vision.memory(pixels) if self.model.vision else 0

    @property
    def grammar_bytes(self) -> int:
        """What the first grammar adds, at the peak of llguidance's indexing of the vocabulary."""
        return self.model.vocabulary * _INDEX_BYTES_FOR_A_TOKEN

    @cached_property
    def windows(self) -> set[int]:
        return {layer.attention.window for layer in self.model.every_layer if layer.attention}


def measure_stored(stored: StoredModel) -> ModelSize:
    return _measure(
        stored.architecture, stored.stages, stored.manifest.rescoring_stage, stored.weights, mtp=stored.has_mtp
    )


def measure_source(source: Source, precision: str | None) -> ModelSize:
    """Only config.json is read."""
    model, recipe = read_architecture(source.read_json(CONFIG)), load_recipe(precision or DEFAULT_PRECISION)
    return _measure(
        model,
        stages_of(split_layers(model)),
        rescoring_stage(recipe, model),
        lambda _: RecipeOutline(recipe),
        mtp=bool(model.mtp),
    )


def estimate_folder(source: Source, precision: str | None) -> ModelSize:
    """No weights are read. Those that follow no recipe of ours are taken for the precision nearest to their size."""
    if precision in precisions():
        return measure_source(source, precision)
    stored = sum(source.size(name) or 0 for name in source.files() if name.endswith(".bin") and "vision" not in name)
    sizes = [measure_source(source, name) for name in precisions()]
    return min(sizes, key=lambda size: abs(size.tables + sum(s.dense + s.experts for s in size.stages) - stored))


def _measure(
    model: Architecture, stages: list[Stage], rescoring: str | None, weights: Callable[[str], Weights], *, mtp: bool
) -> ModelSize:
    """`weights` gives those of a stage or a table by its name."""
    rows = [weights(name).matrix(name, model.vocabulary, model.hidden) for name in {"embeddings", rescoring} if name]
    sizes = [_measure_stage(model, stage, weights(stage.name)) for stage in stages]
    tables = sum(part.nbytes for table in rows for part in table.parts)
    if not mtp:
        return ModelSize(model, sizes, tables)
    head = _measure_stage(model, MtpStage(), weights(MTP))
    frequent = sizes[-1].dense * min(FREQUENT_TOKENS, model.vocabulary) // model.vocabulary
    return ModelSize(model, sizes, tables, replace(head, dense=head.dense + frequent))


def _measure_stage(model: Architecture, stage: Stage, weights: Weights) -> StageSize:
    held = stage.inventory(model, weights)
    experts = [weight for weight in held if isinstance(weight, Matrix) and is_routed(weight.values.name)]
    every, routed = ([part.nbytes for weight in group for part in weight.parts] for group in (held, experts))
    layers = stage.specs(model)
    chosen = [layer.experts.top_k * layer.experts.width * model.hidden for layer in layers if layer.experts]
    return StageSize(
        stage,
        kind=" + ".join(sorted({*(layer.mixer.kind for layer in layers), *["experts"] * bool(experts)})) or "head",
        dense=sum(every) - sum(routed),
        experts=sum(routed),
        largest=max(every),
        fusable=is_fusable(experts),
        widest=max((_widest(model, layer) for layer in layers), default=model.vocabulary),
        chosen_expert_values=max(chosen, default=0),
        layers=tuple(layers),
    )


def _widest(model: Architecture, layer: Layer) -> int:
    mixer = 2 * layer.mixer.query_width if isinstance(layer.mixer, Attention) else layer.mixer.channels
    return max(model.hidden, mixer, layer.experts.top_k * model.hidden if layer.experts else layer.feed_forward.width)
