"""The whole conversion, from a source to a folder."""

import shutil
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
from ovserve.graphs.errors import ModelError, format_size
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stages import MtpStage, split_layers, stages_of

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
        weights = _compressed(checkpoint, recipe) if checkpoint and recipe else AdoptedWeights(source, model)
        vision = model.vision if (checkpoint.has_vision if checkpoint else has_vision(source)) else None
        images = read_image_settings(source) if vision else None
        files = [table_file(name, model, weights) for name in dict.fromkeys(["embeddings", rescoring]) if name]
        stages = stages_of(spans) + [MtpStage()] * bool(checkpoint and checkpoint.has_mtp)
        files += [stage_file(stage, model, weights) for stage in stages]
        _write(files + ([vision_file(vision, model, weights)] if vision and recipe else []), weights, folder)
        if vision and adopting:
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


def _compressed(checkpoint: Checkpoint, recipe: Recipe) -> StreamedWeights:
    from ovserve.converters.compression import CompressedWeights  # NNCF takes seconds to import

    return CompressedWeights(checkpoint, recipe)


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
