import sys

import pytest
from platformdirs import user_cache_path

from tests.support.gpu import IRIS_XE, METEOR_LAKE, real_or_emulated


@pytest.fixture(scope="session")
def new_cache(tmp_path_factory):
    """Makes a home for caches with no verdict in it, but with the CPU's kernels."""

    def make():
        (home := tmp_path_factory.mktemp("cache") / "ovserve").mkdir()
        (kernels := user_cache_path("ovserve") / "kernels").mkdir(parents=True, exist_ok=True)
        if sys.platform == "linux":  # Windows lets few users make links
            (home / "kernels").symlink_to(kernels)
        return home.parent

    return make


@pytest.fixture(scope="session")
def cache_home(new_cache):
    return new_cache()


@pytest.fixture(scope="session")
def gpu(cache_home):
    return real_or_emulated(METEOR_LAKE, cache_home)


@pytest.fixture(scope="module", params=[METEOR_LAKE, IRIS_XE], ids=["128 EUs", "96 EUs"])
def each_gpu(request, cache_home):
    return real_or_emulated(request.param, cache_home)
