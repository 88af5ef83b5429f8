"""The whole conversion, from a source to a folder."""

from pathlib import Path

from ovserve.converters import text_settings
from ovserve.converters.checkpoint import Checkpoint
from ovserve.converters.manifest import CONFIG, TEMPLATE, Manifest, describe_file
from ovserve.converters.recipe import load_recipe
from ovserve.converters.source import Source
from ovserve.converters.stages import plan_layer_stages, plan_rescoring_stage, write_stages
from ovserve.converters.tokenizer import converting_tokenizer
from ovserve.graphs.errors import ModelError
from ovserve.graphs.families import read_architecture


def convert(source: Source, precision: str, folder: Path) -> Manifest:
    # The small files come first, so that an unusable model is refused before its weights are fetched.
    recipe = load_recipe(precision)
    model = read_architecture(source.read_json(CONFIG))
    vocabulary = text_settings.read_vocabulary(source)
    if vocabulary.size > model.vocabulary:
        raise ModelError(f"The tokenizer has {vocabulary.size} tokens, but the model only {model.vocabulary}.")
    sampling = text_settings.read_sampling(source)
    (folder / CONFIG).write_text(source.read_text(CONFIG), encoding="utf-8")
    if template := text_settings.read_template(source):
        (folder / TEMPLATE).write_text(template, encoding="utf-8")

    with converting_tokenizer(source.require(text_settings.TOKENIZER_JSON), folder):
        checkpoint = Checkpoint(source, model)
        # NNCF takes seconds to import, which the tokenizer's process can use.
        from ovserve.converters.compression import CompressedWeights

        write_stages(model, CompressedWeights(checkpoint, recipe), recipe, folder)

    manifest = Manifest(
        source=source.name,
        revision=source.revision,
        precision=precision,
        recipe=recipe,
        layer_stages=plan_layer_stages(model),
        rescoring_stage=plan_rescoring_stage(model, recipe),
        vocabulary=vocabulary,
        sampling=sampling,
        files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
    )
    manifest.write(folder)
    return manifest
