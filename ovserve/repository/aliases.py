"""The names that pulls gave with --model_name. A model lies under its source's id, where OVMS puts it."""

from pathlib import Path

from ovserve.common.manifest import read_record
from ovserve.repository import names
from ovserve.repository.layouts import versions_in
from ovserve.repository.staging import locked
from ovserve.system.atomic_files import write_json

_FILE = ".ovserve_names.json"


def add_alias(root: Path, alias: str, name: str) -> None:
    with locked(root / _FILE):
        write_json(root / _FILE, _aliases(root) | {alias: name})


def folder_of(root: Path, name: str) -> str:
    """Relative to the repository. A model that lies under this very name comes first."""
    own = names.is_name(name) and versions_in(root / name, name)
    return names.check_name(name if own else _aliases(root).get(name, name))


def _aliases(root: Path) -> dict[str, str]:
    return read_record(root / _FILE, dict[str, str]) if (root / _FILE).is_file() else {}
