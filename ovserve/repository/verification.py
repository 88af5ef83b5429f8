"""Refuses a version whose files are damaged."""

import math
from contextlib import suppress
from pathlib import Path

from ovserve.errors import DamagedError
from ovserve.graphs.ir import Node, read_nodes
from ovserve.repository.checksums import CHECKSUMS, read_checksums, verify_files
from ovserve.repository.first_use import verify_unchanged
from ovserve.repository.layouts import Version, model_files

_FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4}
_LEAST_FACTORS, _PIECE_BYTES = 64, 4096


def verify(version: Version) -> None:
    """What ovserve has pulled has checksums. Any other model gets them at its first load, if it looks whole."""
    folder = version.files
    if version.kind == "converted":
        verify_files(folder, version.manifest.files)
    elif (folder / CHECKSUMS).is_file():
        verify_files(folder, read_checksums(folder))
    else:
        for path in model_files(folder):
            with suppress(OSError, ValueError, KeyError):  # whatever reads the model says what is wrong with it
                if version.kind == "export":
                    _look_for_holes(path)
            with suppress(OSError):
                verify_unchanged(path)


def _look_for_holes(path: Path) -> None:
    """A copy that stopped half way may leave zeros, and no trained model has a matrix or scales of nothing else."""
    with path.with_suffix(".bin").open("rb") as file:
        for node in read_nodes(path.read_bytes()):
            if node.op == "Const" and node.outline.element in _FLOAT_BYTES and _is_factor(node):
                count = math.prod(node.outline.shape)
                size = count * _FLOAT_BYTES[node.outline.element]
                file.seek(node.offset)
                pieces = (file.read(min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES))
                if count >= _LEAST_FACTORS and all(piece and not piece.strip(b"\0") for piece in pieces):
                    raise DamagedError(f"{file.name} has zeros in place of weights; copy the model again.")


def _is_factor(node: Node) -> bool:
    users = [last for user in node.users for last in (user.users if user.op == "Convert" else [user])]
    return any(user.op in ("Multiply", "MatMul") for user in users)
