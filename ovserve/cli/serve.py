"""`serve`."""

import asyncio
import logging
from argparse import Namespace

from ovserve.catalog.entries import VersionPolicy, chosen_models, whole_repository
from ovserve.cli.common import given_fields, given_settings
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.protocols.access import Access, read_key
from ovserve.protocols.server import Listener, serve_forever
from ovserve.repository.repository import Repository
from ovserve.system.logs import start_logging


def serve(options: Namespace) -> None:
    start_logging(logging.INFO)
    access = read_access(options, "OVSERVE_API_KEY")
    repository, settings = Repository(options.repo), given_settings(options)
    policy = options.version_policy and VersionPolicy(*options.version_policy)
    if options.models:
        catalog = chosen_models(repository, options.models, settings, policy)
    else:
        catalog = whole_repository(repository, settings, policy)
    host = ModelHost(catalog, Limits(**given_fields(options, Limits)), None if options.models else repository)
    listen(host, access, options)


def listen(host: ModelHost, access: Access, options: Namespace) -> None:
    rest = Listener((options.host,), options.rest_port)
    grpc = None if options.no_grpc else Listener((options.host,), options.grpc_port)
    asyncio.run(serve_forever(host, access, rest, grpc, must_load=True))


def read_access(options: Namespace, *key_variables: str) -> Access:
    key = read_key(options.api_key_file, *key_variables)
    return Access(key, options.allowed_hosts, options.allowed_origins, options.tls_cert, options.tls_key)
