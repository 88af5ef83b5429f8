"""config.json: the models that a server offers."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ovserve.catalog.entries import CatalogEntry, VersionPolicy
from ovserve.common.manifest import read_record
from ovserve.errors import ModelError
from ovserve.ovms.options import translate
from ovserve.repository.aliases import folder_of

_Seconds = Annotated[float, Meta(ge=0)]


class _Latest(Struct, forbid_unknown_fields=True):
    num_versions: Annotated[int, Meta(ge=1)] = 1


class _Specific(Struct, forbid_unknown_fields=True):
    versions: Annotated[list[Annotated[int, Meta(ge=1)]], Meta(min_length=1)]


class _Policy(Struct, forbid_unknown_fields=True):
    latest: _Latest | None = None
    specific: _Specific | None = None
    all: dict[str, Any] | None = None


class _Wrapped(Struct, forbid_unknown_fields=True):
    config: dict[str, Any]


class _Metrics(Struct, forbid_unknown_fields=True):
    enable: bool = True


class _Monitoring(Struct, forbid_unknown_fields=True):
    metrics: _Metrics | None = None


class _Config(Struct, forbid_unknown_fields=True):
    model_config_list: list[_Wrapped] = msgspec.field(default_factory=list)
    mediapipe_config_list: list[dict[str, Any]] = msgspec.field(default_factory=list)
    monitoring: _Monitoring | None = None
    idle_unload_timeout_seconds: _Seconds | None = None
    pipeline_config_list: list[Any] | None = None
    custom_loader_config_list: list[Any] | None = None
    custom_node_library_config_list: list[Any] | None = None


class _ModelFields(Struct):
    name: str
    base_path: str | None = None
    graph_path: str | None = None
    model_version_policy: Any = None
    idle_unload_timeout_seconds: _Seconds | None = None


def read_config(path: Path) -> list[CatalogEntry]:
    config = read_record(path, _Config)
    for name in ("pipeline_config_list", "custom_loader_config_list", "custom_node_library_config_list"):
        if getattr(config, name):
            raise ModelError(f"ovserve doesn't support `{name}`; remove it from {path}.")
    shared = {"idle_unload_timeout_seconds": config.idle_unload_timeout_seconds}
    models = [wrapped.config for wrapped in config.model_config_list] + config.mediapipe_config_list
    entries = [read_entry(shared | fields, path.parent, str(path)) for fields in models]
    listed = [entry.name for entry in entries]
    if twice := next((name for name in listed if listed.count(name) > 1), None):
        raise ModelError(f"{path} names '{twice}' twice.")
    return entries


def read_entry(fields: dict[str, Any], folder: Path, where: str) -> CatalogEntry:
    """One model, with paths relative to `folder`."""
    try:
        model = msgspec.convert(fields, _ModelFields, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"A model in {where} is not valid: {error}.") from error
    if not model.name or "@" in model.name:
        raise ModelError(f"A model in {where} is named '{model.name}', but a name can't be empty or hold '@'.")
    if "://" in (model.base_path or ""):
        raise ModelError(f"ovserve doesn't support cloud storage; copy {model.base_path} to a folder.")
    path = folder / Path(model.base_path or folder_of(folder, model.name)).expanduser()
    options = {name: value for name, value in fields.items() if name not in _ModelFields.__struct_fields__}
    return CatalogEntry(
        model.name,
        path,
        translate(options, where),
        read_policy(model.model_version_policy or {"latest": {}}),
        preload=True,
        idle_seconds=model.idle_unload_timeout_seconds,
        graph=path / model.graph_path if model.graph_path else None,
    )


def read_policy(value: Any) -> VersionPolicy:
    try:
        read = msgspec.json.decode if isinstance(value, str) else msgspec.convert
        policy = read(value, type=_Policy)
    except msgspec.DecodeError as error:
        raise ModelError(f"model_version_policy is not valid: {error}.") from error
    if [policy.latest, policy.specific, policy.all].count(None) != 2:
        raise ModelError("model_version_policy needs exactly one of `latest`, `specific` and `all`.")
    latest = policy.latest.num_versions if policy.latest else None
    return VersionPolicy(latest, tuple(policy.specific.versions) if policy.specific else ())
