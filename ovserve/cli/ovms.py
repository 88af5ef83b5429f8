"""OVMS's command line, which has options and no command."""

import argparse
import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovserve.catalog.entries import Catalog, CatalogEntry, with_context_ceiling
from ovserve.catalog.ovms_config import read_config, read_entry
from ovserve.cli import arguments
from ovserve.cli.common import given_fields, given_settings
from ovserve.cli.models import print_models
from ovserve.cli.ovms_modes import WHERE, configure, edit_config, pull
from ovserve.cli.serve import read_access
from ovserve.common.manifest import CONFIG
from ovserve.converters.formats import GGUF
from ovserve.errors import ModelError
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.ovms.options import NAMES
from ovserve.protocols.server import Listener, serve_forever
from ovserve.repository.repository import Repository
from ovserve.system.logs import start_logging

logger = logging.getLogger(__name__)
_LEVELS = {"TRACE": logging.DEBUG} | {
    name: logging.getLevelNamesMapping()[name] for name in ("DEBUG", "INFO", "WARNING", "ERROR")
}
_GRAPH_ONLY = ("device", "normalize_embeddings")
# They size OVMS's own threads and caches.
_NEEDLESS = ("grpc_workers", "rest_workers", "grpc_max_threads", "grpc_memory_quota", "cache_dir")
_LOOPBACK = ("127.0.0.1",)
_MODES = ("pull", "list_models", "add_to_config", "remove_from_config", "configure")
_REPOSITORY_VARIABLE = "OVMS_MODEL_REPOSITORY_PATH"


def run_as_ovms(line: list[str]) -> None:
    options, unknown = _parser().parse_known_args(line)
    if unknown:
        raise ModelError(f"ovserve doesn't support {unknown[0].partition('=')[0]}; remove it from {WHERE}.")
    if options.gguf_filename:
        raise ModelError(f"{options.gguf_filename} {GGUF}.")
    if len(modes := [mode for mode in _MODES if vars(options)[mode]]) > 1:
        raise ModelError(f"--{modes[0]} and --{modes[1]} can't be given together.")
    start_logging(_LEVELS[options.log_level], options.log_path)
    model_options = {name: value for name in NAMES if (value := vars(options).get(name)) is not None}
    own, repository = given_settings(options, exclude=NAMES), Repository(options.model_repository_path)
    if options.list_models:
        return print_models(repository)
    if options.add_to_config or options.remove_from_config:
        return edit_config(options, model_options)
    if options.configure:
        return configure(options, model_options)
    if not (options.pull or options.port or options.rest_port):
        raise ModelError("Give --rest_port for REST, --port for gRPC, or both.")
    if options.pull or (options.source_model and not options.config_path):
        options.source_model = options.source_model or options.model_name
        if not options.source_model:
            raise ModelError("--pull needs --source_model.")
        options.model_name = options.model_name or options.source_model
        options.model_path = str(pull(options, repository, model_options))
    if options.pull:
        return print(f"{options.source_model} is in {options.model_path}")

    access, catalog = (
        read_access(options, "OVSERVE_API_KEY", "API_KEY"),
        _catalog(options, repository, model_options),
    )
    settings = with_context_ceiling(own) if options.config_path else own
    host = ModelHost(partial(_with_settings, catalog, settings), Limits(**given_fields(options, Limits)))
    pairs = (options.rest_bind_address, options.rest_port), (options.grpc_bind_address, options.port)
    if any(port and not addresses for addresses, port in pairs):
        logger.info(
            "Only this machine can connect; for others, give --rest_bind_address and --grpc_bind_address 0.0.0.0."
        )
    rest, grpc = (Listener(addresses or _LOOPBACK, port) if port else None for addresses, port in pairs)
    return asyncio.run(serve_forever(host, access, rest, grpc, must_load=False))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ovserve", description="OVMS's options; see docs/ovms.md.", allow_abbrev=False)
    add = parser.add_argument
    for name in ("model_name", "model_path", "model_version_policy", "config_path", "source_model", "log_path"):
        add(f"--{name}")
    for name in (*(name for name in NAMES if name not in _GRAPH_ONLY), *_NEEDLESS):
        add(f"--{name}", metavar="VALUE")
    for name in ("pull", "overwrite_models", "list_models", "configure", "metrics_enable"):
        add(f"--{name}", nargs="?", const=True, type=lambda text: text.lower() in ("true", "1"))
    for name in ("add_to_config", "remove_from_config"):  # OVMS 2025 took the config's path here
        add(f"--{name}", nargs="?", const=True, type=lambda text: {"true": True, "false": False}.get(text, text))
    add("--gguf_filename", help=argparse.SUPPRESS)
    add("--model_repository_path", default=os.environ.get(_REPOSITORY_VARIABLE))
    add("--weight-format", type=str.lower, choices=("int4", "int8", "fp16"))
    add("--log_level", type=str.upper, choices=_LEVELS, default="INFO")
    for name in ("port", "rest_port"):
        add(f"--{name}", type=arguments.within(0, 65535), default=0)
    for name in ("grpc_bind_address", "rest_bind_address"):
        add(f"--{name}", type=arguments.listed)
    arguments.add_engine(parser)
    arguments.add_memory_options(parser)
    arguments.add_server_options(parser)
    return parser


def _catalog(options: argparse.Namespace, repository: Repository, model_options: dict[str, Any]) -> Catalog:
    single = {
        name: vars(options)[name] for name in ("model_name", "model_path", "model_version_policy", "source_model")
    }
    if not any(single.values()) and os.environ.get(_REPOSITORY_VARIABLE):
        options.config_path = options.config_path or repository.root / CONFIG
    if options.config_path:
        if clash := next((name for name, value in (single | model_options).items() if value is not None), None):
            raise ModelError(f"--{clash} is for one model, so with --config_path it belongs in that file.")
        return partial(read_config, Path(options.config_path).expanduser().absolute())
    if not options.model_name or not (options.model_path or options.model_repository_path):
        raise ModelError("Give --model_name with --model_path, or --source_model, or --config_path.")
    fields = {"name": options.model_name, "base_path": options.model_path} | model_options
    folder = Path.cwd() if options.model_path else repository.root
    entry = read_entry(fields | {"model_version_policy": options.model_version_policy}, folder, WHERE)
    return lambda: [entry]


def _with_settings(catalog: Catalog, settings: Mapping[str, Any]) -> list[CatalogEntry]:
    return [replace(entry, settings={**entry.settings, **settings}) for entry in catalog()]
