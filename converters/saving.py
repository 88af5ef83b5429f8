"""Writes IR to disk."""

import errno
import os
import shutil
from pathlib import Path

from ovserve.graphs.runtime import core, ov

_SLACK_BYTES = 1 << 20


def save_ir(model: ov.Model, path: Path) -> None:
    """A full disk is an `OSError`, as for any other file."""
    constants = sum(node.get_byte_size() for node in model.get_ops() if isinstance(node, ov.op.Constant))
    # OpenVINO reports a failed write without its cause, and a failed last write not at all.
    if shutil.disk_usage(path.parent).free < constants + _SLACK_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        ov.save_model(model, path, compress_to_fp16=False)
        core().read_model(path)
    except RuntimeError as error:
        raise OSError(errno.EIO, f"{path.name} could not be written in full") from error
