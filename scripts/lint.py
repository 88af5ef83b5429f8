"""Runs ruff on everything, mypy on the source and scripts, and import-linter on the source."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = ROOT / "pyproject.toml"
# import-linter has no module to run, and its command may not be on the path.
_IMPORT_LINTER = "from importlinter.cli import lint_imports_command; lint_imports_command()"


def passes(*arguments: str | Path, folder: Path = ROOT) -> bool:
    return subprocess.run([sys.executable, *arguments], cwd=folder).returncode == 0


def lay_out(folder: Path) -> None:
    """mypy and import-linter can't follow setuptools' mapping of folders, so they get them as they are installed."""
    for source in ("ovserve", "scripts"):
        shutil.copytree(ROOT / source, folder / source)
    for source in ("configs", "converters", "graphs"):
        shutil.copytree(ROOT / source, folder / "ovserve" / source)


def types_pass(folder: Path) -> bool:
    settings = ("--config-file", SETTINGS, "--cache-dir", ROOT / ".mypy_cache")
    return passes("-m", "mypy", *settings, "ovserve", *(folder / "scripts").glob("*.py"), folder=folder)


def imports_pass(folder: Path) -> bool:
    return passes("-c", _IMPORT_LINTER, SETTINGS, "--no-cache", "--no-logo", folder=folder)


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        lay_out(folder := Path(name))
        ruff = [passes("-m", "ruff", "check"), passes("-m", "ruff", "format", "--check")]
        return all([*ruff, types_pass(folder), imports_pass(folder)])


if __name__ == "__main__":
    sys.exit(not main())
