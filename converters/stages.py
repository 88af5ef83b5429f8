"""Writes the model as stages of IR, one at a time: embeddings, groups of layers, and the head."""

from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from ovserve.converters.manifest import stage_name
from ovserve.converters.recipe import Recipe
from ovserve.converters.saving import save_ir
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.decoder import Decoder
from ovserve.graphs.forms.stored import StoredForm
from ovserve.graphs.runtime import ov
from ovserve.graphs.weights import Weights

# A stage is held in memory whole while it is converted or compiled.
_STAGE_WEIGHTS = 512 << 20
_MAX_STAGE_LAYERS = 4


def plan_layer_stages(model: Architecture) -> list[tuple[int, int]]:
    layer_weights = model.hidden * (3 * model.intermediate + 4 * model.hidden)
    step = max(1, min(_MAX_STAGE_LAYERS, _STAGE_WEIGHTS // layer_weights))
    return [(first, min(first + step, len(model.layers))) for first in range(0, len(model.layers), step)]


def plan_rescoring_stage(model: Architecture, recipe: Recipe) -> str | None:
    if recipe.choose("head", model.hidden)[0] != 4:
        return None
    return "embeddings" if model.tied else "head_rows"


def write_stages(model: Architecture, weights: Weights, recipe: Recipe, folder: Path) -> None:
    decoder = Decoder(model, weights)

    def table(name: str) -> Callable[[StoredForm], dict[str, ov.Output]]:
        return lambda form: {"rows": form.lookup(weights.matrix(name, model.vocabulary, model.hidden))}

    def layers(span: tuple[int, int]) -> Callable[[StoredForm], dict[str, ov.Output]]:
        return lambda form: {"next_hidden": decoder.layers(form, form.hidden(), range(*span))}

    def head(form: StoredForm) -> dict[str, ov.Output]:
        final, scores = decoder.head(form, form.hidden())
        return {"final": final, "scores": scores}

    stages = {name: table(name) for name in ("embeddings", plan_rescoring_stage(model, recipe)) if name}
    stages |= {stage_name(span): layers(span) for span in plan_layer_stages(model)}
    stages["head"] = head
    for name, build in tqdm(stages.items(), "Converting", unit="stage", leave=False, disable=None):
        form = StoredForm(model)
        save_ir(form.finish(name, **build(form)), folder / f"{name}.xml")
