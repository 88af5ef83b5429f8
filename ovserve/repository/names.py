"""Model names. They become paths, so they are held to a strict pattern."""

import re
import unicodedata
from pathlib import Path

from ovserve.errors import ModelError, UnknownModelError

_PART = r"\w[\w.+-]{0,95}"
_NAME = re.compile(rf"{_PART}(/(?!\d+$){_PART})?")  # a number after the slash would be a version
_VERSION = re.compile(r"[1-9][0-9]{0,8}")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def check_name(name: str) -> str:
    if not is_name(name):
        raise ModelError(f"'{name}' can't be a model's name: use letters, digits, '.', '_', '-' and at most one '/'.")
    return name


def as_stored(root: Path, name: str) -> str:
    """A disk that ignores case keeps the spelling that it met first, so `org/x` may lie in `Org`."""
    path = root
    for part in name.split("/"):
        if (path / part).is_dir() and part not in (entries := [entry.name for entry in path.iterdir()]):
            part = next((entry for entry in entries if _folded(entry) == _folded(part)), part)
        path /= part
    return path.relative_to(root).as_posix()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def name_for_folder(folder: Path) -> str:
    """A snapshot in the hub's cache gets its model's id."""
    if is_name(cached := folder.parent.parent.name.removeprefix("models--").replace("--", "/")) and folder.match(
        "models--*/snapshots/*"
    ):
        return cached
    return re.sub(r"[^\w.+-]+", "-", folder.name).strip(".+-")[:96] or "model"


def split_reference(reference: str) -> tuple[str, int | None]:
    """`name` or `name@2`."""
    name, at, version = reference.partition("@")
    if not is_name(name) or (at and not is_version(version)):
        raise UnknownModelError(f"'{reference}' is neither a folder nor a model's name, such as org/model or model@2.")
    return name, int(version) if at else None
