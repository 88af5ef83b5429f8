"""A folder of models, each as `<name>/<version>/`."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

from platformdirs import user_data_path

from ovserve.common.config import EngineName
from ovserve.common.manifest import CONFIG, Task
from ovserve.converters.addresses import local_path, open_source, split_address
from ovserve.converters.source import FolderSource, InterruptedPullError, Source
from ovserve.errors import ModelError, UnknownModelError
from ovserve.repository import names
from ovserve.repository.checksums import forget_records, record_checksums
from ovserve.repository.derived import forget_derived
from ovserve.repository.gpu_files import forget_gpu_files
from ovserve.repository.layouts import Version, models_in, recognise, versions_in
from ovserve.repository.removal import remove_folders
from ovserve.repository.staging import publish, staging
from ovserve.system.forks import require_own_threads
from ovserve.system.held_files import delete_folder


class Repository:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or os.environ.get("OVSERVE_REPO") or user_data_path("ovserve") / "models").expanduser()

    def versions(self, name: str | None = None) -> list[Version]:
        """The versions of one model or of all, oldest first. Stray folders are ignored."""
        if name is None:
            return [version for found, home in models_in(self.root) for version in versions_in(home, found)]
        stored = names.as_stored(self.root, name) if names.is_name(name) else name
        homes = [home for found, home in models_in(self.root, stored.partition("/")[0]) if found == stored]
        return [version for home in homes for version in versions_in(home, name)]

    def find(self, reference: str) -> Version:
        """`name` is its latest version."""
        reference, revision = split_address(reference)
        if revision:
            raise UnknownModelError(f"A stored model is named by its version, not by the revision '{revision}'.")
        name, number = names.split_reference(reference)
        versions = self.versions(name)
        if not versions:
            raise UnknownModelError(f"The repository has no model named '{name}'.")
        for version in reversed(versions):
            if number in (None, version.number):
                return version
        numbers = ", ".join(str(version.number) for version in versions)
        raise UnknownModelError(f"'{name}' has no version {number}; it has {numbers}.")

    def resolve(self, model: str, engine: EngineName = "auto", task: Task | None = None) -> Version:
        """The stored version of a name, a folder or a hub id, which is pulled if there is none."""
        return self.stored(model) or self.pull(model, engine=engine, task=task)

    def stored(self, model: str) -> Version | None:
        """None for a checkpoint or a hub id that has yet to be pulled. Any other folder is used where it is."""
        model, revision = split_address(model)
        if revision:
            return self.up_to_date(model, revision)
        path = local_path(model).resolve()
        if names.is_version(path.name) and recognise(path):
            siblings = versions_in(path.parent, names.name_for_folder(path.parent))
            return next(version for version in siblings if version.folder == path)
        if versions := versions_in(path, names.name_for_folder(path.with_suffix("") if path.is_file() else path)):
            return versions[-1]
        if (path / CONFIG).is_file():
            return self._pulled_from(FolderSource(path))
        try:
            return self.find(model)
        except UnknownModelError:
            if not path.exists() and ("/" not in model or "@" in model):
                raise
        return None

    def up_to_date(self, source: str, revision: str | None = None) -> Version | None:
        """A version that was pulled from the source as it is now."""
        return self._pulled_from(open_source(source, revision))

    def pull(
        self,
        source: str,
        name: str | None = None,
        precision: str | None = None,
        *,
        engine: EngineName = "auto",
        task: Task | None = None,
        revision: str | None = None,
    ) -> Version:
        """Convert a folder or a hub id into the next version of `name`. An interrupted pull resumes."""
        require_own_threads()
        opened = open_source(source, revision)
        name = names.check_name(name or (names.name_for_folder(Path(opened.name)) if opened.is_local else opened.name))
        identity = metadata.version("ovserve"), opened.name, opened.revision, precision, engine, task
        try:
            with closing(opened), staging(self.root, *identity) as folder:
                _convert(opened, precision, engine, task, folder)
                number = max((stored.number for stored in self.versions(name)), default=0) + 1
                while not publish(folder, self.root / name / str(number)):
                    number += 1
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise ModelError(f"{source} can't be pulled into {self.root}: {error.strerror or error}{where}.") from error
        return self.find(f"{name}@{number}")

    def remove(self, reference: str, *more: str) -> list[Version]:
        """`name` is every version of it. If one of them can't be removed, none is."""
        references, doomed = (reference, *more), dict[Path, Version]()
        for each in references:
            name = names.as_stored(self.root, (chosen := self.find(each)).name)
            doomed |= {v.folder: v for v in self.versions(name) if "@" not in each or v.number == chosen.number}
        kept = [version for version in self.versions() if version.folder not in doomed]
        # The folder of a flat model may hold later versions, and other models.
        for other in kept:
            if holder := next((doomed[folder] for folder in other.folder.parents if folder in doomed), None):
                raise ModelError(f"The folder of {holder} also holds {other}; remove that first.")
        unshared = _digests(doomed.values()) - _digests(kept)
        sources = _sources(doomed.values()) - _sources(kept)
        remove_folders(self.root, list(doomed), " and ".join(references))
        for source in sources:
            forget_derived(source)
            forget_records(source)
        for digest in unshared:
            forget_gpu_files(digest)
        for parent in [parent for version in doomed.values() for parent in Path(version.name, "version").parents[:-1]]:
            with suppress(OSError):  # only if empty
                (self.root / parent).rmdir()
        return list(doomed.values())

    def _pulled_from(self, source: Source) -> Version | None:
        for version in sorted(self.versions(), key=lambda version: -version.number):
            with suppress(ModelError):  # another model's damage is no concern here
                if (origin := version.origin) and (origin.source, origin.revision) == (source.name, source.revision):
                    return version
        return None


def _digests(versions: Iterable[Version]) -> set[str]:
    digests = set()
    for version in versions:
        with suppress(ModelError):  # only a converted model has one, and a damaged one can still be removed
            digests.add(version.manifest.digest)
    return digests


def _sources(versions: Iterable[Version]) -> set[Path]:
    """The folders by which the cache knows them."""
    folders = set()
    for version in versions:
        with suppress(ModelError):  # a graph that can't be read
            folders.add(version.files.resolve())
    return folders


def _convert(source: Source, precision: str | None, engine: EngineName, task: Task | None, folder: Path) -> None:
    # Only a pull needs these, and they are slow to import.
    from ovserve.converters.adoption.weights import is_export
    from ovserve.converters.convert import convert
    from ovserve.converters.exporting import export
    from ovserve.converters.tasks import read_task
    from ovserve.graphs.families import adopts_export, has_graph

    try:
        task = task or read_task(source)
        is_ours = adopts_export if is_export(source) else has_graph
        if task == "generation" and engine == "auto" and is_ours(source.read_json(CONFIG)):
            convert(source, precision, folder)
        else:
            export(source, task, precision, folder)
            record_checksums(folder, "*.xml", "*.bin")
    except Exception as error:
        if not isinstance(error, InterruptedPullError):
            with suppress(OSError):
                delete_folder(folder)
        raise
