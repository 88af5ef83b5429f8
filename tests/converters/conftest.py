from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support.clock import Clock
from tests.support.hub import Hub
from tests.support.models import TOY


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It is this process's hub too, and both sides share a clock that doesn't wait."""
    with closing(Hub(tmp_path / "home")) as server:
        server.folders["org/toy"], server.clock, url = TOY, Clock(), server.environment["HF_ENDPOINT"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", Path(server.environment["HF_HUB_CACHE"]))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr("ovserve.converters.retries.time", server.clock)
        yield server
