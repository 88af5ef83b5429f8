"""Checks a version's hashes, once for each state of its files."""

import hashlib
from contextlib import suppress

from platformdirs import user_cache_path

from ovserve.converters.source import stamp
from ovserve.repository.layouts import Version


def verify(version: Version) -> None:
    """Only a converted model has hashes."""
    if version.kind != "converted":
        return
    # A copy may keep a file's size and time, but it can't choose when its inode last changed.
    changed = max(path.stat().st_ctime_ns for path in version.files.iterdir())
    identity = f"{version.files.resolve()} {stamp(version.files)} {changed}"
    verdict = user_cache_path("ovserve") / "verified" / hashlib.sha256(identity.encode()).hexdigest()
    if not verdict.exists():
        version.manifest.check_hashes(version.files)
        with suppress(OSError):  # then the next load checks again
            verdict.parent.mkdir(parents=True, exist_ok=True)
            verdict.touch()
