"""The modes of OVMS's command line that prepare a repository for its server."""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

from ovserve.catalog.ovms_editing import add_to_config, remove_from_config
from ovserve.common.manifest import CONFIG
from ovserve.converters.addresses import open_source
from ovserve.converters.adoption.weights import is_export
from ovserve.converters.source import FolderSource
from ovserve.converters.tasks import read_task
from ovserve.errors import ModelError
from ovserve.ovms.graph import GRAPH, write_graph
from ovserve.ovms.options import translate
from ovserve.repository import names
from ovserve.repository.aliases import add_alias, folder_of
from ovserve.repository.layouts import problems_in, versions_in
from ovserve.repository.repository import Repository

WHERE = "the command line"


def pull(options: argparse.Namespace, repository: Repository, model_options: dict[str, Any]) -> Path:
    """The model's folder. One that is there already is kept, unless a new version is asked for."""
    name, settings = names.check_name(options.source_model), translate(model_options, WHERE)
    if pulling := options.overwrite_models or not repository.versions(name):
        source = open_source(name)
        task = settings.get("task") or read_task(source)
        precision = options.weight_format or (None if is_export(source) else "int8")  # as OVMS's is
        version = repository.pull(name, name, precision, engine=options.engine or "auto", task=task)
        if (kept := _without_task(model_options)) and not (version.folder / GRAPH).exists():
            write_graph(version.folder / GRAPH, task, kept)
    if options.model_name != name and (pulling or options.pull):
        add_alias(repository.root, options.model_name, name)
    return repository.root / name


def edit_config(options: argparse.Namespace, model_options: dict[str, Any]) -> None:
    mode = options.add_to_config or options.remove_from_config
    name, root = options.model_name, options.model_repository_path
    if not name or not (given := options.config_path or (root if mode is True else mode)):
        raise ModelError("Give --model_name, and --config_path or --model_repository_path.")
    path = Path(given).expanduser()
    path = path / CONFIG if path.is_dir() or given == root else path
    if options.remove_from_config:
        remove_from_config(path, name)
        return print(f"Removed {name} from {path}")

    def from_config(folder: str) -> str:
        """A path is relative to the config, but OVMS's own examples also give one from the working folder."""
        if not (here := Path(folder).absolute()).exists() or (path.parent / folder).exists():
            return folder
        return str(here.relative_to(home) if here.is_relative_to(home := path.parent.absolute()) else here)

    if options.model_path:
        base = from_config(options.model_path)
    else:
        root = Path(from_config(root or ".")).expanduser()
        base = str(root / folder_of(path.parent / root, name))
    fields = {"name": name, "base_path": base, "model_version_policy": options.model_version_policy} | model_options
    add_to_config(path, {field: value for field, value in fields.items() if value}, WHERE)
    return print(f"Added {name} to {path}")


def configure(options: argparse.Namespace, model_options: dict[str, Any]) -> None:
    if not options.model_path:
        raise ModelError("--configure needs --model_path.")
    if not (versions := versions_in(home := Path(options.model_path).expanduser(), "")):
        raise ModelError(problems_in(home, expected=True)[0])
    latest, task = versions[-1], translate(model_options, WHERE).get("task")
    task = task or latest.settings.get("task") or ("tensors" if latest.kind == "classic" else None)
    path = latest.graph or home / GRAPH
    if latest.graph and not (earlier := path.with_name(f"{GRAPH}.old")).exists():
        shutil.copyfile(path, earlier)  # OVMS itself can't run the graph that we write
    elsewhere = {} if latest.files == latest.folder else {"models_path": os.path.relpath(latest.files, path.parent)}
    write_graph(path, task or read_task(FolderSource(latest.files)), elsewhere | _without_task(model_options))
    print(f"Wrote {path}")


def _without_task(model_options: dict[str, Any]) -> dict[str, Any]:
    """A graph's calculator stands for it."""
    return {name: value for name, value in model_options.items() if name != "task"}
