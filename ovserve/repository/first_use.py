"""Trust on first use: a model that came with no checksums gets those that its files had at its first load."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from ovserve.common.manifest import File, describe_file, read_record
from ovserve.errors import DamagedError, ModelError
from ovserve.repository.checksums import records_of, verify_files


class _FirstUse(msgspec.Struct):
    saved: tuple[int, int]  # the time and inode of the model's graph, which every save of the model writes anew
    files: dict[str, tuple[int, File]]  # with their inodes


def verify_unchanged(graph: Path) -> None:
    """`graph` is an .xml or .onnx file. A file that is rewritten in place, with no new graph, has been damaged."""
    record, status = records_of(graph.parent) / f"{graph.name}.first", graph.stat()
    earlier, current = None, _FirstUse((status.st_mtime_ns, status.st_ino), {})
    with suppress(ModelError):  # it is new here
        earlier = read_record(record, _FirstUse)
    known = earlier.files if earlier and earlier.saved == current.saved else {}
    for path in [graph, *_weights_of(graph)]:
        now, blob = path.stat(), path.resolve().name
        inode, file = known.get(path.name, (None, None))
        if path.is_symlink() and re.fullmatch("[0-9a-f]{64}", blob):  # the hub's cache names a file by its hash
            _verify(path, file := File(now.st_size, blob), "download it again")
        elif file and inode == now.st_ino and file.size >= now.st_size:  # one that has grown was still being copied
            _verify(path, file, f"copy the model again, or if the change was meant, touch {graph.name}")
        else:
            file = describe_file(path)
        current.files[path.name] = now.st_ino, file
    if current != earlier:
        with suppress(OSError):  # a cache that is read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(msgspec.json.encode(current))


def _weights_of(graph: Path) -> list[Path]:
    names = [f"{graph.stem}.bin"] if graph.suffix == ".xml" else [f"{graph.name}.data", f"{graph.name}_data"]
    return [path for name in names if (path := graph.with_name(name)).is_file()]


def _verify(path: Path, expected: File, remedy: str) -> None:
    try:
        verify_files(path.parent, {path.name: expected})
    except DamagedError:
        raise DamagedError(f"{path} has changed since it was saved, and is taken for corrupt; {remedy}.") from None
