"""A converted model's folder, opened for loading."""

import json
from collections.abc import Callable
from pathlib import Path

from ovserve.common.manifest import CONFIG, read_manifest
from ovserve.graphs.extras import MTP
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stages import stages_of
from ovserve.graphs.stored_weights import StoredWeights
from ovserve.graphs.weights import Matrix
from ovserve.repository.checksums import check_sizes, verify_files
from ovserve.repository.watch import Watch


class StoredModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        check_sizes(folder, self.manifest.files)
        self.architecture = read_architecture(json.loads((folder / CONFIG).read_bytes()))
        self.stages = stages_of(self.manifest.layer_stages)
        self.has_mtp = f"{MTP}.xml" in self.manifest.files
        self._weights: dict[str, StoredWeights] = {}

    def weights(self, name: str) -> StoredWeights:
        """Those of a stage or a table."""
        if name not in self._weights:
            self._weights[name] = StoredWeights(self.folder / f"{name}.xml")
        return self._weights[name]

    def verify(self, stage: str) -> None:
        """For a stage that is read long after the others, when its path may lead to another file."""
        files = self.manifest.files
        verify_files(self.folder, {name: files[name] for name in (f"{stage}.xml", f"{stage}.bin")})

    def watch(self, progress: Callable[[], object] = lambda: None) -> Watch:
        def lost() -> list[str]:
            return [f"{name}.bin" for name, weights in self._weights.items() if weights.lost]

        return Watch(self.folder, self.manifest.files, lost, progress)

    @property
    def mapped(self) -> list[str]:
        """The files that steps may read."""
        return [f"{name}.bin" for name in self._weights]

    def table(self, name: str) -> Matrix:
        return self.weights(name).matrix(name, self.architecture.vocabulary, self.architecture.hidden)
