"""The versions of a catalog's entry that are on disk now."""

from dataclasses import dataclass, field

from ovserve.catalog.entries import CatalogEntry, VersionPolicy
from ovserve.common.config import ModelConfig
from ovserve.converters.source import stamp
from ovserve.errors import ModelError
from ovserve.repository.checksums import last_change
from ovserve.repository.layouts import Kind, Version, problems_in, versions_in


@dataclass(frozen=True)
class Candidate:
    """A version in one state of its files and settings. When they change, it is another candidate."""

    version: Version
    kind: Kind
    stamp: str
    config: ModelConfig = field(hash=False)
    modified: float = field(compare=False)
    touched: int = field(compare=False)  # it moves even if a file is mended with its old size and time

    @property
    def number(self) -> int:
        return self.version.number


@dataclass(frozen=True)
class EntryScan:
    entry: CatalogEntry
    candidates: list[Candidate]  # oldest first
    present: set[int]  # with the versions that are too broken to be candidates
    problems: list[str]


def scan_entry(entry: CatalogEntry) -> EntryScan:
    policy = entry.policy or VersionPolicy()
    versions = [
        version for version in versions_in(entry.home, entry.name, entry.graph) if policy.allows(version.number)
    ]
    candidates, problems = [], problems_in(entry.home, expected=entry.preload)
    present = {version.number for version in versions}
    for number in sorted(set(policy.specific) - present):
        problems.append(f"{entry.home} has no version {number}, which its policy names; add it, or change the policy.")
    for version in versions:
        try:
            config = ModelConfig.of(**version.settings | dict(entry.settings))
            times = version.folder.stat().st_mtime, last_change(version.files)
            candidates.append(Candidate(version, version.kind, stamp(version.files), config, *times))
        except ModelError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"{version.folder} can't be read: {error.strerror}.")
    return EntryScan(entry, candidates, present, problems)
