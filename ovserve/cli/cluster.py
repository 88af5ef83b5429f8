"""`cluster`."""

import logging
from argparse import Namespace
from dataclasses import replace
from functools import partial

from ovserve.catalog.entries import chosen_models
from ovserve.cli.common import given_fields, given_settings
from ovserve.cli.serve import listen, read_access
from ovserve.cluster.config import read_cluster
from ovserve.cluster.connection import connected
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.repository.repository import Repository
from ovserve.system.logs import start_logging


def cluster(options: Namespace) -> None:
    start_logging(logging.INFO)
    config, access = read_cluster(options.file), read_access(options, "OVSERVE_API_KEY")
    settings = config.settings | given_settings(options)
    catalog = chosen_models(Repository(options.repo), [config.model], settings, None, remote=True)
    with connected(config):
        from ovserve.cluster.worker import ClusterWorker

        limits = replace(Limits(**given_fields(options, Limits)), poll_seconds=0)
        listen(ModelHost(catalog, limits, start_worker=partial(ClusterWorker.start, config)), access, options)
