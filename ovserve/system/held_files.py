"""On Windows a file can't be moved or deleted while it is open, and a virus scanner opens every new one."""

import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
# Access denied, sharing and lock violations, a folder whose files are still being deleted, and a mapped file
_HELD = (5, 32, 33, 145, 1224)
_SCAN_SECONDS = 60


def is_held(error: OSError) -> bool:
    # `open` goes through the C library, which keeps no Windows code.
    code = getattr(error, "winerror", 0)
    return code in _HELD or (code is None and isinstance(error, PermissionError))


def retry_while_held(action: Callable[[], T], seconds: float = _SCAN_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except OSError as error:
            if not is_held(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def delete_file(path: Path) -> None:
    retry_while_held(lambda: path.unlink(missing_ok=True))


def delete_folder(folder: Path) -> None:
    def attempt() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            # Nor does Windows delete a read-only file, as Git's objects are.
            for path in folder.rglob("*"):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(path.stat().st_mode | stat.S_IWUSR)
            shutil.rmtree(folder)

    retry_while_held(attempt)
