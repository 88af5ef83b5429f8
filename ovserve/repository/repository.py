"""A folder of models, each as `<name>/<version>/`."""

import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from platformdirs import user_data_path

from ovserve.converters.manifest import CONFIG, MANIFEST, Manifest, read_manifest
from ovserve.converters.source import FolderSource, InterruptedPullError, Source, open_source
from ovserve.errors import ModelError, UnknownModelError
from ovserve.repository import names
from ovserve.repository.staging import publish, staging


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    folder: Path

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


class Repository:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or os.environ.get("OVSERVE_REPO") or user_data_path("ovserve") / "models").expanduser()

    def versions(self, name: str | None = None) -> list[Version]:
        """The versions of one model or of all, oldest first. Stray folders are ignored."""
        patterns = [f"{names.check_name(name)}/*"] if name else ["*/*", "*/*/*"]
        folders = [path.parent for pattern in patterns for path in self.root.glob(f"{pattern}/{MANIFEST}")]
        found = [
            Version(owner, int(folder.name), folder)
            for folder in folders
            if names.is_version(folder.name) and names.is_name(owner := folder.parent.relative_to(self.root).as_posix())
        ]
        return sorted(found, key=lambda version: (version.name, version.number))

    def find(self, reference: str) -> Version:
        """`name` is its latest version."""
        name, number = names.split_reference(reference)
        versions = self.versions(name)
        if not versions:
            raise UnknownModelError(f"The repository has no model named '{name}'.")
        for version in reversed(versions):
            if number in (None, version.number):
                return version
        numbers = ", ".join(str(version.number) for version in versions)
        raise UnknownModelError(f"'{name}' has no version {number}; it has {numbers}.")

    def resolve(self, model: str) -> Version:
        """The stored version of a name, a folder or a hub id, which is pulled if there is none."""
        return self.stored(model) or self.pull(model)

    def stored(self, model: str) -> Version | None:
        """None for a folder or a hub id that has yet to be pulled."""
        folder = Path(model).expanduser()
        if (folder / MANIFEST).is_file() and (folder / "head.xml").is_file():
            whole = folder.resolve()
            numbered = names.is_version(whole.name)
            return Version(whole.parent.name, int(whole.name), whole) if numbered else Version(whole.name, 1, whole)
        if (folder / CONFIG).is_file():
            return self._pulled_from(FolderSource(folder))
        try:
            return self.find(model)
        except UnknownModelError:
            if not folder.is_dir() and ("/" not in model or "@" in model):
                raise
        return None

    def pull(self, source: str, name: str | None = None, precision: str | None = None) -> Version:
        """Convert a folder or a hub id into the next version of `name`. An interrupted pull resumes."""
        opened = open_source(source)
        local = isinstance(opened, FolderSource)
        name = names.check_name(name or (names.name_for_folder(Path(opened.name).name) if local else source))
        try:
            with staging(self.root, metadata.version("ovserve"), opened.name, opened.revision, precision) as folder:
                _convert(opened, precision, folder)
                number = max((stored.number for stored in self.versions(name)), default=0) + 1
                while not publish(folder, self.root / name / str(number)):
                    number += 1
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise ModelError(f"{source} can't be pulled into {self.root}: {error.strerror or error}{where}.") from error
        return Version(name, number, self.root / name / str(number))

    def remove(self, reference: str) -> list[Version]:
        """`name` is every version of it."""
        newest = self.find(reference)
        doomed = [newest] if "@" in reference else self.versions(newest.name)
        for version in doomed:
            # The version vanishes in one step, so an interruption can't leave half of it on offer.
            with staging(self.root, uuid.uuid4()) as folder:
                shutil.move(version.folder, folder)
                shutil.rmtree(folder)
        for parent in Path(newest.name, "version").parents[:-1]:
            with suppress(OSError):  # only if empty
                (self.root / parent).rmdir()
        return doomed

    def _pulled_from(self, source: FolderSource) -> Version | None:
        for version in sorted(self.versions(), key=lambda version: -version.number):
            with suppress(ModelError):  # another model's damage is no concern here
                if (version.manifest.source, version.manifest.revision) == (source.name, source.revision):
                    return version
        return None


def _convert(source: Source, precision: str | None, folder: Path) -> None:
    from ovserve.converters.convert import convert  # only a pull needs it, and it is slow to import

    try:
        convert(source, precision, folder)
    except Exception as error:
        if not isinstance(error, InterruptedPullError):
            shutil.rmtree(folder, ignore_errors=True)
        raise
