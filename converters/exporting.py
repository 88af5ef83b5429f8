"""Stores a model that has no graph of ours as an optimum-intel export. torch runs only in a process of its own."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from ovserve.common.manifest import CONFIG, ORIGIN, Origin, Task
from ovserve.converters.adoption.weights import is_export
from ovserve.converters.formats import foreign_quantisation
from ovserve.converters.shard_files import INDEX, SINGLE_FILE, check_weights, has_safetensors, read_index
from ovserve.converters.source import Source
from ovserve.errors import ModelError, last_words
from ovserve.system.held_files import delete_folder

_DESCRIPTIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.pbtxt")
_COPIED = [*_DESCRIPTIONS, "[0-9]_*/config.json"]
_WEIGHT_FORMATS = {
    "int4": ["int4", "--group-size", "64", "--ratio", "1.0", "--group-size-fallback", "adjust"],
    "int4-mixed": ["int4", "--group-size", "64", "--ratio", "0.8", "--group-size-fallback", "adjust"],
    "int8": ["int8"],
    "fp16": ["fp16"],
}


def export(source: Source, task: Task, precision: str | None, folder: Path) -> None:
    """A source that is an export already is copied."""
    download = folder / ".download"
    if is_export(source):
        if precision:
            raise ModelError(f"{source.name} is an OpenVINO export, whose weights are kept; omit the precision.")
        files = source.fetch([*_DESCRIPTIONS, "openvino_*.xml", "openvino_*.bin"], download)
        _copy(files, ["openvino_*.xml", "openvino_*.bin"], folder)
    else:
        # An encoder is small, and is bound by arithmetic rather than by reading its weights.
        precision = precision or ("int4" if task == "generation" else "fp16")
        arguments = ["--task", _optimum_task(source, task), "--weight-format", *_WEIGHT_FORMATS[precision]]
        # transformers reads pickled weights that are on this disk already, but none is downloaded.
        pickled = source.is_local and any(file.startswith("pytorch_model") for file in source.files())
        weights = [] if pickled and not has_safetensors(source) else check_weights(source)
        if not find_spec("optimum"):
            raise ModelError(f"{source.name} is converted by optimum-intel; install it with the extra ovserve[export].")
        files = source.fetch([*_DESCRIPTIONS, *weights], download)
        if weights not in ([], [SINGLE_FILE]) and set(weights) != set(read_index(source).values()):
            files = _indexed(files, weights, download / "indexed")
        command = [sys.executable, "-P", "-m", __name__, "--model", str(files), *arguments, str(folder)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode and (verdict := foreign_quantisation(source.read_json(CONFIG))):
            raise ModelError(f"{source.name} {verdict}.")
        if done.returncode:
            raise ModelError(f"optimum-intel can't convert {source.name}: {last_words(done.stderr, done.returncode)}.")
    _copy(files, _COPIED, folder)
    delete_folder(download)
    (folder / ORIGIN).write_bytes(
        msgspec.json.encode(Origin(source.name, source.revision, precision or "copied", task))
    )


def _indexed(files: Path, weights: list[str], folder: Path) -> Path:
    """transformers finds shards by an index alone, and the source isn't ours to write to."""
    folder.mkdir(parents=True, exist_ok=True)
    _copy(files, _COPIED, folder)
    weight_map = {file: str((files / file).absolute()) for file in weights}  # it takes the keys from the files
    (folder / INDEX).write_bytes(msgspec.json.encode({"metadata": {}, "weight_map": weight_map}))
    return folder


def _optimum_task(source: Source, task: Task) -> str:
    config = source.read_json(CONFIG)
    if task == "generation":
        return "image-text-to-text" if "vision_config" in config else "text-generation-with-past"
    if task == "rerank":
        return "text-generation" if "CausalLM" in str(config.get("architectures")) else "text-classification"
    if task == "embeddings":
        return "feature-extraction"
    raise ModelError(
        f"{source.name}, of type '{config.get('model_type')}', is not for text generation, embeddings or reranking; "
        "export it with optimum-cli, and serve that folder over KServe."
    )


def _copy(files: Path, patterns: list[str], folder: Path) -> None:
    for path in [path for pattern in patterns for path in files.glob(pattern) if "safetensors" not in path.name]:
        (target := folder / path.relative_to(files)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _run_optimum(arguments: list[str]) -> None:
    # No text model needs torchvision, and a build of it that doesn't match torch's breaks every import.
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    from optimum.commands.optimum_cli import main

    sys.argv = ["optimum-cli", "export", "openvino", "--library", "transformers", "--disable-convert-tokenizer"]
    sys.argv += arguments
    main()


if __name__ == "__main__":
    _run_optimum(sys.argv[1:])
