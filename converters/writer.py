"""Writes a stage of IR without ever holding it in memory.

OpenVINO serialises the graph with an input in place of each weight. The weights are streamed to the end
of the .bin file, and the inputs are then turned into constants that point there.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

import numpy as np

from ovserve.converters.prefetch import Span
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.extras import VISION, Vision
from ovserve.graphs.forms.stored import StoredForm
from ovserve.graphs.runtime import ov
from ovserve.graphs.stages import Recorder, Stage
from ovserve.graphs.weights import Matrix, Tensor, Weights
from ovserve.system.held_files import retry_while_held

_ALIGNMENT = 64
# Takes the next piece of a tensor.
Put = Callable[[Tensor, np.ndarray], None]


class StreamedWeights(Weights, Protocol):
    """Gives outlines, whose data come later."""

    def contents(self, weights: list[Matrix | Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Consecutive pieces of each of the weights' tensors. A piece lasts until the next is asked for."""

    def spans(self, weights: list[Matrix | Tensor]) -> Iterator[Span]:
        """What `contents` reads of the source, in its order."""


@dataclass(frozen=True)
class StageFile:
    name: str
    graph: Callable[[], ov.Model]
    weights: list[Matrix | Tensor]
    fill: Callable[[Put], None] | None = None  # instead of asking for the weights' contents

    @property
    def tensors(self) -> list[Tensor]:
        return [part for weight in self.weights for part in weight.parts]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def table_file(name: str, model: Architecture, weights: Weights) -> StageFile:
    form, table = StoredForm(model), weights.matrix(name, model.vocabulary, model.hidden)
    return StageFile(name, lambda: form.finish(name, rows=form.lookup(table)), [table])


def stage_file(stage: Stage, model: Architecture, weights: Weights) -> StageFile:
    def graph() -> ov.Model:
        form = StoredForm(model)
        return form.finish(stage.name, **stage.build(model, weights, form, form.hidden()))

    return StageFile(stage.name, graph, stage.inventory(model, weights))


def vision_file(tower: Vision, model: Architecture, weights: Weights) -> StageFile:
    form, recorder = StoredForm(model), Recorder(weights)
    graph = form.finish(VISION, features=tower.graph(recorder, form, model.hidden))
    return StageFile(VISION, lambda: graph, recorder.asked)


def write_stage(stage: StageFile, source: StreamedWeights, folder: Path, advance: Callable[[int], object]) -> None:
    """The .xml file appears last, and marks the stage as finished. `advance` gets the bytes written."""
    draft, data_path = folder / "draft.xml", folder / f"{stage.name}.bin"
    try:
        ov.serialize(stage.graph(), draft, data_path)
        tree = ElementTree.parse(draft)
    except (RuntimeError, ElementTree.ParseError) as error:
        raise OSError(f"{stage.name} could not be written in full") from error

    offsets, end = {}, data_path.stat().st_size
    for tensor in stage.tensors:
        offsets[tensor.name] = end + -end % _ALIGNMENT
        end = offsets[tensor.name] + tensor.nbytes
    cursors = dict(offsets)
    with retry_while_held(lambda: data_path.open("r+b")) as file:

        def put(tensor: Tensor, piece: np.ndarray) -> None:
            file.seek(cursors[tensor.name])
            cursors[tensor.name] += file.write(np.ascontiguousarray(piece).data.cast("B"))
            advance(piece.nbytes)

        if stage.fill:
            stage.fill(put)
        else:
            for tensor, piece in source.contents(stage.weights):
                put(tensor, piece)
        file.flush()
        os.fsync(file.fileno())

    layers = {layer.attrib["name"]: layer for layer in tree.iterfind("layers/layer[@type='Parameter']")}
    for tensor in stage.tensors:
        assert cursors[tensor.name] == offsets[tensor.name] + tensor.nbytes, tensor.name
        layers[tensor.name].set("type", "Const")
        layers[tensor.name].findall("data")[0].attrib |= {
            "offset": str(offsets[tensor.name]),
            "size": str(tensor.nbytes),
        }
    with retry_while_held(lambda: draft.open("wb")) as xml:
        tree.write(xml, xml_declaration=True, encoding="utf-8")
        xml.flush()
        os.fsync(xml.fileno())
    retry_while_held(lambda: draft.replace(folder / f"{stage.name}.xml"))
