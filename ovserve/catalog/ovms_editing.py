"""Adds a model to a config.json, or takes one out. The rest of the file keeps its content."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ovserve.catalog.ovms_config import read_entry
from ovserve.common.manifest import read_record
from ovserve.errors import ModelError
from ovserve.repository.staging import locked
from ovserve.system.atomic_files import write_json

_MODELS, _GRAPHS = "model_config_list", "mediapipe_config_list"
_Lists = list[list[dict[str, Any]]]


def add_to_config(path: Path, flags: dict[str, str], where: str) -> None:
    read_entry(flags, path.parent, where)
    entry = {name: _as_json(name, value) for name, value in flags.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with _edited(path) as lists:
        if any(_name(listed) == entry["name"] for entries in lists for listed in entries):
            raise ModelError(f"{path} has a model named '{entry['name']}' already; use --remove_from_config first.")
        lists[0].append({"config": entry})


def remove_from_config(path: Path, name: str) -> None:
    if not path.is_file():
        raise ModelError(f"{path} doesn't exist.")
    with _edited(path) as lists:
        if all(_name(listed) != name for entries in lists for listed in entries):
            raise ModelError(f"{path} has no model named '{name}'.")
        for entries in lists:
            entries[:] = [listed for listed in entries if _name(listed) != name]


@contextmanager
def _edited(path: Path) -> Iterator[_Lists]:
    with locked(path):
        config = read_record(path, dict[str, Any]) if path.exists() else {}
        if "model_type" in config or "architectures" in config:
            raise ModelError(f"{path} is a model's own config, not a server's; give another --config_path.")
        lists = [config.setdefault(_MODELS, []), config.get(_GRAPHS, [])]
        try:
            msgspec.convert(lists, _Lists)
        except msgspec.ValidationError as error:
            raise ModelError(f"{path} is not valid: `{_MODELS}` and `{_GRAPHS}` must be lists of objects.") from error
        yield lists
        write_json(path, config)


def _name(listed: dict[str, Any]) -> object:
    return (listed["config"] if isinstance(listed.get("config"), dict) else listed).get("name")


def _as_json(name: str, value: str) -> Any:
    """A flag's text, as the type that OVMS's schema wants."""
    if name == "nireq":
        return int(float(value))
    return json.loads(value) if name not in ("name", "base_path") and value.lstrip().startswith("{") else value
