"""Notices when the files of a loaded model are damaged in place, which changes its mapped weights."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ovserve.common.manifest import File
from ovserve.errors import EngineError, ModelError
from ovserve.repository.checksums import OpenFile

logger = logging.getLogger(__name__)


class Watch:
    """Only one thread may use it at a time."""

    def __init__(
        self,
        folder: Path,
        files: Mapping[str, File],
        lost: Callable[[], Iterable[str]] = list,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        """`lost` names the files whose mappings are gone. `progress` is called after each file, as hashing is slow."""
        self._lost, self._progress = lost, progress
        self._files = {name: OpenFile(folder / name, file) for name, file in files.items()}
        self.damaged: str | None = None
        for file in self._files.values():
            file.verify()

    def check(self, names: Iterable[str] | None = None) -> None:
        """A write moves a file's time before its data, so whatever was computed before a check that passes is sound.

        Damage is for good, as caches may hold what came of it.
        """
        self.damaged = self.damaged or next(iter(self._lost()), None)
        for name in () if self.damaged else self._files if names is None else names:
            try:
                self._files[name].verify()
            except ModelError as error:
                logger.error("A loaded model's file has changed: %s", error)
                self.damaged = name
                break
            self._progress()
        if self.damaged:
            raise EngineError(f"{self.damaged} was damaged while the model was loaded; mend it, and load it again.")

    def close(self) -> None:
        for file in self._files.values():
            file.close()
