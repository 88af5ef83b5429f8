"""`pull`, `list` and `rm`."""

from argparse import Namespace

from ovserve.cli.common import print_table
from ovserve.common.config import EngineName
from ovserve.errors import ModelError, format_size
from ovserve.repository.layouts import Version
from ovserve.repository.repository import Repository


def pull(options: Namespace) -> None:
    engine: EngineName = options.engine or "auto"
    repository, revision = Repository(options.repo), options.revision
    if options.if_changed and (latest := repository.up_to_date(options.source, revision)):
        return print(f"{latest} is up to date.")
    version = repository.pull(
        options.source, options.name, options.precision, engine=engine, task=options.task, revision=revision
    )
    _, _, precision, size, _ = _row(version)
    return print(f"Pulled {version} ({precision}, {size}) into {version.folder}")


def list_models(options: Namespace) -> None:
    print_models(Repository(options.repo))


def print_models(repository: Repository) -> None:
    print_table([("NAME", "VERSION", "PRECISION", "SIZE", "SOURCE"), *map(_row, repository.versions())])


def remove(options: Namespace) -> None:
    for version in Repository(options.repo).remove(*options.models):
        print(f"Removed {version}")


def _row(version: Version) -> tuple[str, ...]:
    try:
        origin, size = version.origin, format_size(version.size)
    except ModelError as error:
        return version.name, str(version.number), "-", "-", str(error)
    return (
        version.name,
        str(version.number),
        origin.precision if origin else "-",
        size,
        origin.source if origin else "-",
    )
