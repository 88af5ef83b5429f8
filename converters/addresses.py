"""Finds the source that a user means by a folder, a Hugging Face id or an address on the hub."""

import re
from pathlib import Path
from urllib.parse import unquote

from ovserve.common.manifest import CONFIG
from ovserve.converters.formats import GGUF, foreign_file, names_gguf
from ovserve.converters.source import FolderSource, Source
from ovserve.errors import ModelError

_MAIN = "main"
_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?P<id>[\w.-]+(?:/(?!tree/|blob/|resolve/)[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?/?(?:[?#].*)?",
    re.IGNORECASE,
)


def split_address(model: str) -> tuple[str, str | None]:
    """The id in an address on the hub, and its revision unless that is main. Anything else stays as it is."""
    if not (match := _HUB_URL.fullmatch(model.strip())) or Path(model).exists():
        return model, None
    return match["id"], None if match["revision"] in (None, _MAIN) else unquote(match["revision"])


def local_path(model: str, revision: str | None = None) -> Path:
    """A model's folder in the hub's cache stands for one of its snapshots."""
    path = Path(model).expanduser()
    reference = path / "refs" / (revision or _MAIN)
    commit = reference.read_text().strip() if reference.is_file() else revision
    if commit and (path / "snapshots" / commit).is_dir():
        return path / "snapshots" / commit
    if revision and path.exists():
        raise ModelError(f"{model} is on this disk, and has no revision '{revision}'; name a Hugging Face id instead.")
    return path


def open_source(source: str, revision: str | None = None) -> Source:
    source, addressed = split_address(source)
    if revision and addressed not in (None, revision):
        raise ModelError(f"The address names the revision '{addressed}', not '{revision}'; give only one.")
    opened: Source
    if (path := local_path(source, revision := revision or addressed)).is_dir():
        opened = FolderSource(path)
    elif path.is_file():
        raise ModelError(f"{source} {foreign_file(path)}.")
    elif names_gguf(source):
        raise ModelError(f"{source} {GGUF}.")
    elif re.fullmatch(_HUB_ID, source):
        from ovserve.converters.hub import open_hub  # slow to import

        opened = open_hub(source, revision or _MAIN)
    else:
        hint = "; give a revision with --revision" if re.fullmatch(f"{_HUB_ID}@.+", source) else ""
        raise ModelError(f"'{source}' is neither a folder nor a Hugging Face id, such as Qwen/Qwen3.5-4B{hint}.")
    if not opened.has(CONFIG):
        raise opened.refusal(f"has no {CONFIG}, so it is not a Transformers checkpoint")
    return opened
