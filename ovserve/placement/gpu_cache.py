"""What is kept of a model on a GPU from one load to the next: its compiled stages, and the canaries' verdict."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from ovserve.graphs.families import FAMILIES
from ovserve.graphs.runtime import ov
from ovserve.placement.canaries.trials import Finding
from ovserve.placement.gpus import Gpu, driver_version
from ovserve.repository.gpu_files import gpu_folder
from ovserve.system import posix
from ovserve.system.sources import source_digest

_VERDICT = "verdict.json"


class Verdict(msgspec.Struct):
    """It holds only for the first four."""

    gpu: str
    driver: str
    openvino: str
    code: str
    findings: dict[str, Finding] = {}  # by a trial's key
    files: dict[str, tuple[int, int]] = {}  # the size and time of each compiled file, once it was whole on disk


class GpuCache:
    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self.stages, self._file = folder / "stages", folder / _VERDICT
        self.verdict = Verdict(gpu.name, driver_version(gpu), ov.get_version(), _code_digest())
        with suppress(OSError, ValueError):
            kept = msgspec.json.decode(self._file.read_bytes(), type=Verdict)
            if msgspec.structs.replace(kept, findings={}, files={}) == self.verdict:
                self.verdict = kept
        self.prune()

    def prune(self) -> None:
        """OpenVINO checks nothing that it reads back, so a file that was cut short or has changed must go."""
        for path in self.stages.glob("*"):
            with suppress(OSError):
                if self.verdict.files.get(path.name) != _stamp(path):
                    path.chmod(0o600)  # Windows won't delete a read-only file
                    path.unlink()

    def save(self) -> None:
        """Vouches for the compiled files that are there now."""
        lasting = {key: finding for key, finding in self.verdict.findings.items() if finding.lasting}
        with suppress(OSError):  # then the next load does the work again
            stamps = {path.name: _stamp(path) for path in self.stages.glob("*")}
            for name, _ in stamps.items() - self.verdict.files.items():
                (self.stages / name).chmod(0o600)
                posix.flush(self.stages / name)
            self.verdict.files = stamps
            text = msgspec.json.encode(msgspec.structs.replace(self.verdict, findings=lasting))
            self._file.write_bytes(msgspec.json.format(text))


@contextmanager
def opened(digest: str, gpu: Gpu, *, exact: bool) -> Iterator[GpuCache]:
    """One load at a time has it, so replicas that start together share one set of trials."""
    variant = hashlib.sha256(repr((gpu.name, gpu.design, exact)).encode()).hexdigest()[:16]
    with ExitStack() as stack:
        try:
            (folder := gpu_folder(digest) / variant).mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock"))
        except OSError:  # a home that is read-only
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        yield GpuCache(folder, gpu)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _code_digest() -> str:
    """Of the code that decides what a GPU runs, and how it is judged."""
    modules = ["placement.canaries.examiner", *(f"graphs.families.{name.partition(':')[0]}" for name in FAMILIES)]
    return hashlib.sha256("".join(source_digest(f"ovserve.{module}") for module in modules).encode()).hexdigest()[:16]
