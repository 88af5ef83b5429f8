"""Ways in which a stored file goes bad, and is put right."""

import os
import shutil

from tests.support.models import user
from tests.support.server import eventually


def publish(version, target):
    shutil.copytree(version.folder, hidden := target.with_name(f"{target.name}.tmp"))
    return hidden.rename(target)


def overwrite(path, content):
    """In place, and keeping the file's time, as a disk's fault or `rsync --inplace` would."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_half(path):
    """Gives what the file held."""
    good = path.read_bytes()
    overwrite(path, good[: len(good) // 2].ljust(len(good), b"\0"))
    return good


def mend(server, path, good):
    assert server.fetch("/health")[0] == 503
    overwrite(path, good)
    eventually(lambda: server.fetch("/health")[0] == 200)


def add(server):
    """The version of `m` that answered, and rightly."""
    reply = server.chat.completions.create(model="m", messages=user("What is 2 + 2?"), temperature=0)
    assert reply.choices[0].message.content == "The sum is 4."
    return reply.system_fingerprint
