"""Where the cache keeps what a GPU has compiled of a model. It goes when the model does."""

import shutil
from pathlib import Path

from platformdirs import user_cache_path


def gpu_folder(digest: str) -> Path:
    # Windows allows a path 260 characters.
    return user_cache_path("ovserve") / "gpu" / digest[:24]


def forget_gpu_files(digest: str) -> None:
    shutil.rmtree(gpu_folder(digest), ignore_errors=True)
