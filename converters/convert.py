"""The whole conversion, from a source to a folder."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ovserve.converters.adoption.vision import adopt_vision, has_vision
from ovserve.converters.adoption.weights import AdoptedWeights, is_export
from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.manifest import CONFIG, MANIFEST, Manifest, describe_file
from ovserve.converters.recipe import DEFAULT_PRECISION, Recipe, load_recipe
from ovserve.converters.source import Source
from ovserve.converters.text_files import writing_text_files
from ovserve.converters.text_settings import read_image_settings
from ovserve.converters.writer import StageFile, StreamedWeights, stage_file, table_file, vision_file, write_stage
from ovserve.graphs.architecture import Architecture, Vision
from ovserve.graphs.errors import ModelError, format_size
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stages import MtpStage, Stage, split_layers, stages_of

_ADOPTED = "adopted"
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
    spans, rescoring = split_layers(model), recipe.rescoring_stage(model) if recipe else None
    with writing_text_files(source, folder) as text:
        if text.vocabulary.size > model.vocabulary:
            raise ModelError(f"The tokenizer has {text.vocabulary.size} tokens, but the model only {model.vocabulary}.")
        checkpoint = Checkpoint(source, model) if recipe else None
        vision = model.vision if (checkpoint.has_vision if checkpoint else has_vision(source)) else None
        images, tables = (
            read_image_settings(source) if vision else None,
            [*dict.fromkeys(["embeddings", rescoring or "embeddings"])],
        )
        if checkpoint and recipe:
            _compress(checkpoint, recipe, model, vision, tables, stages_of(spans), folder)
        else:
            weights = AdoptedWeights(source, model)
            files = [table_file(name, model, weights) for name in tables]
            _write(files + [stage_file(stage, model, weights) for stage in stages_of(spans)], weights, folder)
            if vision:
                adopt_vision(source, folder)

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


def _compress(
    checkpoint: Checkpoint,
    recipe: Recipe,
    model: Architecture,
    vision: Vision | None,
    tables: list[str],
    stages: list[Stage],
    folder: Path,
) -> None:
    # NNCF and Numba take seconds to import.
    from ovserve.converters.calibration import Calibration
    from ovserve.converters.compression import CompressedWeights

    weights, stages = CompressedWeights(checkpoint, recipe), stages + [MtpStage()] * checkpoint.has_mtp
    calibration, files = (
        Calibration(model, weights, folder, stages),
        [table_file(name, model, weights) for name in tables],
    )
    for stage in stages:
        fill = partial(calibration.fill, stage) if recipe.calibrated else None
        files.append(replace(stage_file(stage, model, weights), fill=fill))
    _write(files + ([vision_file(vision, model, weights)] if vision else []), weights, folder)
    calibration.clean_up()


def _write(files: list[StageFile], weights: StreamedWeights, folder: Path) -> None:
    missing = [file for file in files if not (folder / f"{file.name}.xml").exists()]
    for file in missing:
        (folder / f"{file.name}.bin").unlink(missing_ok=True)
    total, left = (sum(file.size for file in group) for group in (files, missing))
    if (free := shutil.disk_usage(folder).free) < (needed := left + _OTHER_FILES_BYTES):
        raise ModelError(f"The model needs {format_size(needed)} of disk space, and {format_size(free)} is free.")
    with tqdm(desc="Converting", total=total, initial=total - left, unit="B", unit_scale=True, disable=None) as bar:
        for file in missing:
            write_stage(file, weights, folder, bar.update)
