"""A folder of models, each as `<name>/<version>/`."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from ovserve.converters.manifest import CONFIG, MANIFEST, Manifest, read_manifest
from ovserve.converters.recipe import DEFAULT_PRECISION
from ovserve.converters.source import FolderSource
from ovserve.errors import ModelError, UnknownModelError
from ovserve.repository import names
from ovserve.repository.staging import Staging, staging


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
        folder = Path(model).expanduser()
        if (folder / MANIFEST).is_file() and (folder / "head.xml").is_file():
            whole = folder.resolve()
            numbered = names.is_version(whole.name)
            return Version(whole.parent.name, int(whole.name), whole) if numbered else Version(whole.name, 1, whole)
        if (folder / CONFIG).is_file():
            return self._pulled_from(FolderSource(folder)) or self.pull(model)
        try:
            return self.find(model)
        except UnknownModelError:
            if not folder.is_dir() and ("/" not in model or "@" in model):
                raise
        return self.pull(model)

    def pull(self, source: str, name: str | None = None, precision: str = DEFAULT_PRECISION) -> Version:
        """Convert a folder or a hub id into the next version of `name`."""
        folder = Path(source).expanduser()
        local = folder.is_dir()
        if not local and (folder.exists() or not names.is_name(source)):
            raise ModelError(f"'{source}' is neither a folder nor a Hugging Face id, such as Qwen/Qwen3.5-4B.")
        name = names.check_name(name or (names.name_for_folder(folder.resolve().name) if local else source))
        try:
            with staging(self.root, source) as area:
                _convert(folder if local else source, precision, area)
                number = max((version.number for version in self.versions(name)), default=0) + 1
                while not area.publish(self.root / name / str(number)):
                    number += 1
                area.discard_downloads()
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise ModelError(f"{source} can't be pulled into {self.root}: {error.strerror or error}{where}.") from error
        return Version(name, number, self.root / name / str(number))

    def remove(self, reference: str) -> list[Version]:
        """`name` is every version of it."""
        newest = self.find(reference)
        doomed = [newest] if "@" in reference else self.versions(newest.name)
        for version in doomed:
            # The version vanishes in one step, and an interrupted deletion is finished by the next pull.
            with staging(self.root, str(version)) as area:
                if version.folder.is_symlink():
                    version.folder.unlink()
                else:
                    shutil.move(version.folder, area.output)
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


def _convert(source: Path | str, precision: str, area: Staging) -> None:
    # These take a second to import, and only a pull needs them.
    from ovserve.converters.convert import convert
    from ovserve.converters.hub import HubSource, HubUnreachableError

    try:
        opened = FolderSource(source) if isinstance(source, Path) else HubSource(source, area.downloads)
        convert(opened, precision, area.output)
    except ModelError as error:
        if not isinstance(error, HubUnreachableError):
            area.discard_downloads()
        raise
