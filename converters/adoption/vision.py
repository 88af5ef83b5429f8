"""Joins the three graphs of an export's vision tower into our one stage. Their weights are unchanged."""

from pathlib import Path

from ovserve.converters.source import Source
from ovserve.converters.text_only import named, replace_input
from ovserve.errors import ModelError, reason_for
from ovserve.graphs.forms.graph import f32, ints
from ovserve.graphs.runtime import core, ops, ov
from ovserve.graphs.vision import STAGE, blend_positions
from ovserve.system.held_files import delete_folder

_PARTS = [f"openvino_vision_embeddings{part}_model.xml" for part in ("", "_pos", "_merger")]


def has_vision(source: Source) -> bool:
    return any(map(source.has, _PARTS))


def adopt_vision(source: Source, folder: Path) -> None:
    files = source.fetch(["openvino_vision_embeddings*"], download := folder / ".download")
    try:
        embedding, table, blocks = (core().read_model(files / name, config={"ENABLE_MMAP": False}) for name in _PARTS)
        patches, corners = named(embedding.get_parameters()[0], "patches"), named(table.get_parameters()[0], "corners")
        shares = named(ops.parameter([4, -1], f32), "shares")
        embedded, rows = (part.get_results()[0].input_value(0) for part in (embedding, table))
        replace_input(blocks.input("hidden_states").node, ops.add(embedded, blend_positions(rows, shares)).output(0))
        # Its mask keeps several images apart, and we give it one at a time.
        replace_input(blocks.input("attention_mask").node, ops.broadcast(f32(0), ints(1, 1, 1)).output(0))
        angles = named(blocks.input("rotary_pos_emb").node, "angles")
        blocks.output(0).set_names({"features"})
        joined = ov.Model(blocks.get_results(), [patches, corners, shares, angles])
    except RuntimeError as error:
        raise ModelError(
            f"The vision tower of {source.name} is incomplete or unknown ({reason_for(error)})."
        ) from error
    ov.save_model(joined, folder / f"{STAGE}.xml", compress_to_fp16=False)
    delete_folder(download)
