"""Replaces a file in one step, as a running server may read it at any moment."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from ovserve.system import posix
from ovserve.system.held_files import retry_while_held


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=4, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    draft = (path := path.resolve()).with_name(f".{path.name}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        retry_while_held(lambda: posix.flush(draft))
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        retry_while_held(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)
