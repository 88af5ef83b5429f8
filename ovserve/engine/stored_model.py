"""A converted model's folder, opened for loading."""

import json
from collections.abc import Iterator
from pathlib import Path

from ovserve.converters.manifest import CONFIG, read_manifest, stage_name
from ovserve.graphs.constants import StoredWeights
from ovserve.graphs.decoder import Decoder
from ovserve.graphs.families import read_architecture
from ovserve.graphs.weights import Matrix


class StoredModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.manifest.check_files(folder)
        self.architecture = read_architecture(json.loads((folder / CONFIG).read_bytes()))

    @property
    def loaded_bytes(self) -> int:
        """The weights that a runner holds. The tables stay in their mapped files."""
        stages = ["head", *map(stage_name, self.manifest.layer_stages)]
        return sum(self.manifest.files[f"{stage}.bin"].size for stage in stages)

    def layer_stages(self) -> Iterator[tuple[Decoder, range]]:
        for span in self.manifest.layer_stages:
            yield Decoder(self.architecture, self._weights(stage_name(span))), range(*span)

    def head_stage(self) -> Decoder:
        return Decoder(self.architecture, self._weights("head"))

    def table(self, stage: str) -> Matrix:
        return self._weights(stage).matrix(stage, self.architecture.vocabulary, self.architecture.hidden)

    def _weights(self, stage: str) -> StoredWeights:
        return StoredWeights(self.folder / f"{stage}.xml")
