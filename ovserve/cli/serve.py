"""`serve`."""

import asyncio
import logging
from argparse import Namespace

from ovserve.cli.common import load_options
from ovserve.protocols.host import ModelHost
from ovserve.protocols.server import serve_forever
from ovserve.repository.repository import Repository
from ovserve.settings import Settings


def serve(options: Namespace) -> None:
    logging.getLogger("ovserve").setLevel(logging.INFO)
    repository = Repository(options.repo)
    host = ModelHost(repository, Settings(**load_options(options)), [repository.resolve(m) for m in options.models])
    asyncio.run(serve_forever(host, options.host, options.rest_port))
