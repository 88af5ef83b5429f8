"""The whole conversion, from a source to a folder."""

import filecmp
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ovserve.common.manifest import CONFIG, MANIFEST, Manifest, Recipe, describe_file
from ovserve.converters.adoption.vision import adopt_vision, exported_tower
from ovserve.converters.adoption.weights import AdoptedWeights, is_export
from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.formats import foreign_quantisation
from ovserve.converters.recipe import DEFAULT_PRECISION, load_recipe, rescoring_stage
from ovserve.converters.shard_files import check_weights
from ovserve.converters.source import Source
from ovserve.converters.text_files import writing_text_files
from ovserve.converters.text_settings import read_image_settings
from ovserve.converters.writer import StageFile, StreamedWeights, stage_file, table_file, vision_file, write_stage
from ovserve.errors import ModelError, format_size
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stages import MtpStage, Stage, split_layers, stages_of
from ovserve.system.held_files import delete_file

_ADOPTED, _EMBEDDINGS = "adopted", "embeddings"
_OTHER_FILES_BYTES = 32 << 20


def convert(source: Source, precision: str | None, folder: Path) -> Manifest:
    """Stages that `folder` already holds, from an interrupted conversion of the same source, are kept."""
    # The small files come first, so that an unusable model is refused before its weights are fetched.
    model = read_architecture(source.read_json(CONFIG))
    adopting = is_export(source)
    if adopting and precision:
        raise ModelError(
            f"{source.name} is an OpenVINO export, whose weights are taken as they are; omit the precision."
        )
    precision = _ADOPTED if adopting else precision or DEFAULT_PRECISION
    recipe = None if adopting else load_recipe(precision)
    if recipe:
        if verdict := foreign_quantisation(source.read_json(CONFIG)):
            raise ModelError(f"{source.name} {verdict}.")
        check_weights(source)
    spans, rescoring = split_layers(model), None
    with writing_text_files(source, folder) as text:
        if text.vocabulary.size > model.vocabulary:
            raise ModelError(f"The tokenizer has {text.vocabulary.size} tokens, but the model only {model.vocabulary}.")
        checkpoint = Checkpoint(source, model) if recipe else None
        tower = checkpoint.model.vision if checkpoint else exported_tower(source, model)
        images = read_image_settings(source, tower.image_settings) if tower else None
        if checkpoint and recipe:
            rescoring = _compress(source, checkpoint, recipe, stages_of(spans), folder)
        else:
            weights = AdoptedWeights(source, model)
            files = [stage_file(stage, model, weights) for stage in stages_of(spans)]
            _write([table_file(_EMBEDDINGS, model, weights), *files], source, weights, folder)
            if tower:
                adopt_vision(source, tower, folder)

    manifest = Manifest(
        source=source.name,
        revision=source.revision,
        precision=precision,
        recipe=recipe,
        layer_stages=spans,
        rescoring_stage=rescoring,
        vocabulary=text.vocabulary,
        sampling=text.sampling,
        images=images,
        files={path.name: describe_file(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST},
    )
    manifest.write(folder)
    return manifest


def _compress(source: Source, checkpoint: Checkpoint, recipe: Recipe, stages: list[Stage], folder: Path) -> str | None:
    """Gives the stage that rescores the head."""
    # NNCF and Numba take seconds to import.
    from ovserve.converters.calibration import Calibration
    from ovserve.converters.compression import CompressedWeights

    model, weights = checkpoint.model, CompressedWeights(checkpoint, recipe)
    stages, rescoring = stages + [MtpStage()] * bool(model.mtp), rescoring_stage(recipe, model)
    calibration = Calibration(model, weights, folder, stages)
    files = [table_file(name, model, weights) for name in dict.fromkeys([_EMBEDDINGS, rescoring or _EMBEDDINGS])]
    for stage in stages:
        fill = partial(calibration.fill, stage) if recipe.calibrated else None
        files.append(replace(stage_file(stage, model, weights), fill=fill))
    files += [vision_file(model.vision, model, weights)] if model.vision else []
    checkpoint.check_the_rest()
    _write(files, source, weights, folder)
    calibration.clean_up()
    # Many checkpoints save a tied head beside the embeddings, and one copy of those rows is enough.
    rows = folder / f"{rescoring}.bin"
    if rescoring in (None, _EMBEDDINGS) or not filecmp.cmp(rows, rows.with_stem(_EMBEDDINGS), shallow=False):
        return rescoring
    for path in (rows.with_suffix(".xml"), rows):
        delete_file(path)
    return _EMBEDDINGS


def _write(files: list[StageFile], source: Source, weights: StreamedWeights, folder: Path) -> None:
    missing = [file for file in files if not (folder / f"{file.name}.xml").exists()]
    for file in missing:
        delete_file(folder / f"{file.name}.bin")
    total, left = (sum(file.size for file in group) for group in (files, missing))
    if (free := shutil.disk_usage(folder).free) < (needed := left + _OTHER_FILES_BYTES):
        raise ModelError(f"The model needs {format_size(needed)} of disk space, and {format_size(free)} is free.")
    with (
        source.reading_ahead(list(weights.spans(file.weights)) for file in missing),
        tqdm(desc="Converting", total=total, initial=total - left, unit="B", unit_scale=True, disable=None) as bar,
    ):
        for file in missing:
            write_stage(file, weights, folder, bar.update)
