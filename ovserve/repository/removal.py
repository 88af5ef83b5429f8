"""Deletes the folders of some versions: all of them, or none."""

import uuid
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ovserve.errors import ModelError
from ovserve.repository.staging import locked
from ovserve.system.held_files import delete_folder, is_held, retry_while_held

_PREFIX = ".rm-"
_SCAN_SECONDS = 5  # a file that is held for longer is taken to be in use


def remove_folders(root: Path, folders: list[Path], what: str) -> None:
    outermost = [folder for folder in folders if not any(other in folder.parents for other in folders)]
    try:
        with locked(root / _PREFIX):
            _hide(outermost)
            # With them goes what an interrupted removal left.
            for hidden in [path for depth in range(3) for path in root.glob(f"{'*/' * depth}{_PREFIX}*/")]:
                with suppress(OSError):
                    delete_folder(hidden)
    except OSError as error:
        advice = "it is in use; stop the program that has loaded it, or unload it from the server"
        reason = advice if is_held(error) else f"{error.strerror or error} ({error.filename})"
        raise ModelError(f"{what} can't be removed, so nothing was deleted: {reason}.") from error


def _hide(folders: list[Path]) -> None:
    for file in [path for folder in folders for path in folder.rglob("*") if path.is_file()]:
        # This changes nothing, but Windows refuses it for just the files that it won't delete.
        retry_while_held(partial(file.replace, file), _SCAN_SECONDS)
    with ExitStack() as undo:
        for folder in folders:
            # It stays beside its old place, and so on its own disk, where a move is one step.
            (hidden := folder.with_name(f"{_PREFIX}{uuid.uuid4().hex[:8]}")).mkdir()
            undo.callback(hidden.rmdir)
            moved = retry_while_held(partial(folder.rename, hidden / "old"), _SCAN_SECONDS)
            undo.callback(retry_while_held, partial(moved.rename, folder))
        undo.pop_all()
