"""Runs ruff on everything, and mypy on the source and scripts."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def passes(*arguments: str | Path, folder: str | Path = ROOT) -> bool:
    return subprocess.run([sys.executable, "-m", *arguments], cwd=folder).returncode == 0


def types_pass() -> bool:
    # mypy can't follow setuptools' mapping of folders, so it gets them laid out as they are installed.
    with tempfile.TemporaryDirectory() as folder:
        for source in ("ovserve", "scripts"):
            shutil.copytree(ROOT / source, Path(folder, source))
        for source in ("configs", "converters", "graphs"):
            shutil.copytree(ROOT / source, Path(folder, "ovserve", source))
        settings = ("--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache")
        return passes("mypy", *settings, "ovserve", *Path(folder, "scripts").glob("*.py"), folder=folder)


if __name__ == "__main__":
    sys.exit(not all([passes("ruff", "check"), passes("ruff", "format", "--check"), types_pass()]))
