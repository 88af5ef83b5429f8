"""Joins the graphs of an export's vision tower into our one stage. Their weights are unchanged."""

from pathlib import Path

from ovserve.converters.source import Source
from ovserve.errors import ModelError, reason_for
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.extras import VISION, Vision
from ovserve.graphs.runtime import core, ov
from ovserve.system.held_files import delete_folder


def exported_tower(source: Source, model: Architecture) -> Vision | None:
    return model.vision if model.vision and any(map(source.has, model.vision.exported_graphs)) else None


def adopt_vision(source: Source, tower: Vision, folder: Path) -> None:
    patterns = [f"{name.removesuffix('.xml')}.*" for name in tower.exported_graphs]
    files = source.fetch(patterns, download := folder / ".download")
    try:
        graphs = [core().read_model(files / name, config={"ENABLE_MMAP": False}) for name in tower.exported_graphs]
        joined = tower.join_export(graphs)
    except RuntimeError as error:
        raise ModelError(
            f"The vision tower of {source.name} is incomplete or unknown ({reason_for(error)})."
        ) from error
    ov.save_model(joined, folder / f"{VISION}.xml", compress_to_fp16=False)
    delete_folder(download)
