"""`pull`, `list` and `rm`."""

from argparse import Namespace

from ovserve.cli.common import print_table
from ovserve.errors import ModelError, format_size
from ovserve.repository.repository import Repository, Version


def pull(options: Namespace) -> None:
    version = Repository(options.repo).pull(options.source, options.name, options.precision)
    print(
        f"Pulled {version} ({version.manifest.precision}, {format_size(version.manifest.size)}) into {version.folder}"
    )


def list_models(options: Namespace) -> None:
    print_table([("NAME", "VERSION", "PRECISION", "SIZE", "SOURCE"), *map(_row, Repository(options.repo).versions())])


def remove(options: Namespace) -> None:
    repository = Repository(options.repo)
    # A misspelt name deletes nothing, even if it comes last.
    for reference in options.models:
        repository.find(reference)
    for reference in dict.fromkeys(options.models):
        for version in repository.remove(reference):
            print(f"Removed {version}")


def _row(version: Version) -> tuple[str, ...]:
    try:
        manifest = version.manifest
    except ModelError as error:
        return version.name, str(version.number), "-", "-", str(error)
    return version.name, str(version.number), manifest.precision, format_size(manifest.size), manifest.source
