"""What ovserve makes of a folder that it doesn't own. It goes in the cache, so the folder may be read-only."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ovserve.common.manifest import FORMAT, read_manifest
from ovserve.converters.source import FolderSource
from ovserve.errors import ModelError
from ovserve.repository.checksums import forget_records, read_checksums, record_checksums, verify_files
from ovserve.repository.gpu_files import forget_gpu_files
from ovserve.repository.staging import publish, staging
from ovserve.system.held_files import delete_folder

logger = logging.getLogger(__name__)
_SOURCE = "source.txt"


def derived(source: FolderSource, purpose: str, make: Callable[[Path], object]) -> Path:
    """A folder that `make` has filled from the source as it is now. One that has been damaged is filled again."""
    root = (home := _home(source.name)).parent
    target = home / f"{purpose}-{FORMAT}-{source.revision}"
    if _is_whole(target):
        return target
    try:
        with staging(root, target) as folder:
            try:
                if not _is_whole(target):
                    if target.exists():
                        logger.warning("What the cache has of %s is damaged or outdated.", source.name)
                        delete_folder(target)
                    _forget_outdated(root, home, source.revision)
                    logger.info("Preparing %s in %s", source.name, home)
                    make(folder)
                    record_checksums(folder, "**/*")
                    home.mkdir(exist_ok=True)
                    (home / _SOURCE).write_text(source.name, encoding="utf-8")
                    publish(folder, target)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ModelError(f"{source.name} can't be prepared in {root}: {error.strerror or error}.") from error
    return target


def forget_derived(folder: Path) -> None:
    """All that the cache has made of a folder."""
    _delete(_home(str(folder.resolve())))


def _home(source: str) -> Path:
    return user_cache_path("ovserve") / "derived" / hashlib.sha256(source.encode()).hexdigest()[:24]


def _delete(folder: Path) -> None:
    """With what has been made of it in turn."""
    for inner in [folder, *folder.glob("**/")]:
        forget_records(inner)
        with suppress(ModelError):  # only an adopted model has a manifest
            forget_gpu_files(read_manifest(inner).digest)
    shutil.rmtree(folder, ignore_errors=True)


def _is_whole(target: Path) -> bool:
    try:
        verify_files(target, read_checksums(target))
    except ModelError:
        return False
    return True


def _forget_outdated(root: Path, home: Path, revision: str) -> None:
    outdated = [folder for folder in home.glob("*/") if not folder.name.endswith(revision)]
    for record in root.glob(f"*/{_SOURCE}"):
        with suppress(OSError, ValueError):
            outdated += [] if Path(record.read_text(encoding="utf-8")).exists() else [record.parent]
    for folder in outdated:
        _delete(folder)
