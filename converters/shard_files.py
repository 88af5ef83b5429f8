"""Chooses the files that hold a checkpoint's weights. Its index may be absent, or left from an earlier save."""

import re
from collections import defaultdict
from pathlib import PurePath

from ovserve.converters.source import Source
from ovserve.errors import ModelError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,6})(?P<rest>-of-(?P<count>\d{1,6})\.safetensors)")
# PEFT's and Mistral's, which name their tensors in other ways
FOREIGN = ("adapter_model", "consolidated")


def listed_safetensors(source: Source) -> list[str]:
    return [file for file in source.files() if file.endswith(".safetensors") and "/" not in file]


def has_safetensors(source: Source) -> bool:
    return bool(_candidates(source)) or source.has(SINGLE_FILE)


def check_weights(source: Source) -> list[str]:
    for file in (files := main_files(source, read_index(source))):
        source.require(file)
    return files


def read_index(source: Source) -> dict[str, str]:
    """The file of each tensor."""
    if not (index := source.read_json(INDEX, optional=True)):
        return {}
    weight_map = index.get("weight_map")
    files = {key: str(file) for key, file in weight_map.items()} if isinstance(weight_map, dict) else {}
    if not files or any(PurePath(file).name != file for file in set(files.values())):
        raise ModelError(f"{INDEX} of {source.name} must map tensors to files beside it.")
    return files


def main_files(source: Source, index: dict[str, str]) -> list[str]:
    """One that is named here may be missing, which reading it reports."""
    indexed, present = sorted(set(index.values())), _candidates(source)
    if SINGLE_FILE not in indexed and (SINGLE_FILE in present if present else source.has(SINGLE_FILE)):
        return [SINGLE_FILE]  # before the index, as in transformers
    if indexed and (not present or set(present) >= set(indexed)):
        return indexed
    saves = _saves([file for file in present if file not in indexed])
    whole = [files for files in saves if set(present) >= set(files)]
    if len(whole) > 1:
        raise ModelError(
            f"{source.name} has both {whole[0][0]} and {whole[1][0]}; delete the shards that are outdated."
        )
    if whole or set(present) & set(indexed):
        return next(iter(whole), indexed)
    if present:
        return next(iter(saves), present)
    raise source.refusal("has no safetensors weights, and is no OpenVINO export")


def _candidates(source: Source) -> list[str]:
    return [file for file in listed_safetensors(source) if not file.startswith(FOREIGN)]


def _saves(files: list[str]) -> list[list[str]]:
    """For each series of shards that has a member here, the names of them all."""
    numbers = defaultdict[tuple[str, str, int], list[str]](list)
    for match in filter(None, map(_SHARD.fullmatch, files)):
        numbers[match["stem"], match["rest"], int(match["count"])].append(match["number"])
    saves = []
    for (stem, rest, count), found in numbers.items():
        first, digits = min(1, *map(int, found)), min(map(len, found))  # some tools count from zero
        last = max(first + count - 1, *map(int, found))
        saves.append([f"{stem}{number:0{digits}}{rest}" for number in range(first, last + 1)])
    return saves
