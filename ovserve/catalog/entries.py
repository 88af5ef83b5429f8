"""A catalog's entries, and the catalogs that `serve` makes from its command line."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovserve.errors import ModelError
from ovserve.repository.layouts import models_in, versions_in
from ovserve.repository.repository import Repository


@dataclass(frozen=True)
class VersionPolicy:
    """With neither field, every version."""

    latest: int | None = None
    specific: tuple[int, ...] = ()

    def allows(self, number: int) -> bool:
        return not self.specific or number in self.specific


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    home: Path
    settings: Mapping[str, Any] = field(default_factory=dict)  # for `ModelConfig.of`, over the model's own
    policy: VersionPolicy | None = None  # with none, older versions load only when a request names them
    preload: bool = False
    idle_seconds: float | None = None  # 0 is never
    graph: Path | None = None
    remote: bool = False  # it runs on other machines' memory


# Called at every poll, on a thread.
Catalog = Callable[[], Iterable[CatalogEntry]]


def with_context_ceiling(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """One context length for unlike models is a ceiling."""
    return {**settings, "context_ceiling": True} if settings.get("context_length") else settings


def whole_repository(repository: Repository, settings: Mapping[str, Any], policy: VersionPolicy | None) -> Catalog:
    settings = with_context_ceiling(settings)
    return lambda: [CatalogEntry(name, home, settings, policy) for name, home in models_in(repository.root)]


def chosen_models(
    repository: Repository,
    models: list[str],
    settings: Mapping[str, Any],
    policy: VersionPolicy | None,
    *,
    remote: bool = False,
) -> Catalog:
    """Pulls what is missing. A model follows its new versions, unless one of them was named.

    Replicas can't hold two versions at once, so a `remote` model keeps the one that it starts with.
    """
    entries: dict[str, CatalogEntry] = {}
    settings = with_context_ceiling(settings) if len(models) > 1 else settings
    for model in models:
        version = repository.resolve(model, settings.get("engine", "auto"), settings.get("task"))
        home = version.folder.parent if version.numbered else version.folder
        named = model.endswith(f"@{version.number}") or (version.numbered and Path(model).resolve() == version.folder)
        pinned = remote or named or version != versions_in(home, version.name)[-1]
        chosen = VersionPolicy(specific=(version.number,)) if pinned else policy
        if earlier := entries.get(version.name):
            if earlier.home.resolve() != home.resolve():
                raise ModelError(f"{earlier.home} and {home} would both be served as '{version.name}'; rename one.")
            both = earlier.policy and earlier.policy.specific and pinned
            chosen = (
                VersionPolicy(specific=(*earlier.policy.specific, version.number)) if earlier.policy and both else None
            )
        entries[version.name] = CatalogEntry(version.name, home, settings, chosen, preload=True, remote=remote)
    return entries.values
