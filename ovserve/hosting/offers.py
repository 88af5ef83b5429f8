"""Which models a server offers, and which versions of them are on disk now."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovserve.common.config import ModelConfig
from ovserve.converters.source import stamp
from ovserve.errors import ModelError
from ovserve.repository.checksums import last_change
from ovserve.repository.layouts import Kind, Version, models_in, problems_in, versions_in
from ovserve.repository.repository import Repository


@dataclass(frozen=True)
class Policy:
    """With neither field, every version."""

    latest: int | None = None
    specific: tuple[int, ...] = ()

    def allows(self, number: int) -> bool:
        return not self.specific or number in self.specific


@dataclass(frozen=True)
class Offer:
    name: str
    home: Path
    settings: Mapping[str, Any] = field(default_factory=dict)  # for `ModelConfig.of`, over the model's own
    policy: Policy | None = None  # with none, older versions load only when a request names them
    preload: bool = False
    idle_seconds: float | None = None  # 0 is never
    graph: Path | None = None
    remote: bool = False  # it runs on other machines' memory


# Called at every poll, on a thread.
Catalogue = Callable[[], Iterable[Offer]]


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
class Survey:
    offer: Offer
    candidates: list[Candidate]  # oldest first
    present: set[int]  # with the versions that are too broken to be candidates
    problems: list[str]


def survey(offer: Offer) -> Survey:
    policy = offer.policy or Policy()
    versions = [
        version for version in versions_in(offer.home, offer.name, offer.graph) if policy.allows(version.number)
    ]
    candidates, problems = [], problems_in(offer.home, expected=offer.preload)
    present = {version.number for version in versions}
    for number in sorted(set(policy.specific) - present):
        problems.append(f"{offer.home} has no version {number}, which its policy names; add it, or change the policy.")
    for version in versions:
        try:
            config = ModelConfig.of(**version.settings | dict(offer.settings))
            times = version.folder.stat().st_mtime, last_change(version.files)
            candidates.append(Candidate(version, version.kind, stamp(version.files), config, *times))
        except ModelError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"{version.folder} can't be read: {error.strerror}.")
    return Survey(offer, candidates, present, problems)


def for_many(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """One context length for unlike models is a ceiling."""
    return {**settings, "context_ceiling": True} if settings.get("context_length") else settings


def whole_repository(repository: Repository, settings: Mapping[str, Any], policy: Policy | None) -> Catalogue:
    settings = for_many(settings)
    return lambda: [Offer(name, home, settings, policy) for name, home in models_in(repository.root)]


def chosen_models(
    repository: Repository,
    models: list[str],
    settings: Mapping[str, Any],
    policy: Policy | None,
    *,
    remote: bool = False,
) -> Catalogue:
    """Pulls what is missing. A model follows its new versions, unless one of them was named.

    Replicas can't hold two versions at once, so a `remote` model keeps the one that it starts with.
    """
    offers: dict[str, Offer] = {}
    settings = for_many(settings) if len(models) > 1 else settings
    for model in models:
        version = repository.resolve(model, settings.get("engine", "auto"), settings.get("task"))
        home = version.folder.parent if version.numbered else version.folder
        named = model.endswith(f"@{version.number}") or (version.numbered and Path(model).resolve() == version.folder)
        pinned = remote or named or version != versions_in(home, version.name)[-1]
        chosen = Policy(specific=(version.number,)) if pinned else policy
        if earlier := offers.get(version.name):
            if earlier.home.resolve() != home.resolve():
                raise ModelError(f"{earlier.home} and {home} would both be served as '{version.name}'; rename one.")
            both = earlier.policy and earlier.policy.specific and pinned
            chosen = Policy(specific=(*earlier.policy.specific, version.number)) if earlier.policy and both else None
        offers[version.name] = Offer(version.name, home, settings, chosen, preload=True, remote=remote)
    return offers.values
