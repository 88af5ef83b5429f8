"""Joins a vision-language export's embeddings and decoder, as openvino-genai takes token ids only for a plain LLM."""

from pathlib import Path

import numpy as np

from ovserve.common.manifest import EXPORTED_LANGUAGE_MODEL, EXPORTED_MODEL
from ovserve.errors import ModelError, reason_for
from ovserve.graphs.runtime import core, ops, ov
from ovserve.graphs.surgery import named, replace_input

_EMBEDDINGS = "openvino_text_embeddings_model.xml"


def write_text_only(export: Path, folder: Path) -> None:
    try:
        decoder, embeddings = (core().read_model(export / name) for name in (EXPORTED_LANGUAGE_MODEL, _EMBEDDINGS))
    except RuntimeError as error:
        raise ModelError(f"{export} can't be read ({reason_for(error)}).") from error
    inputs = {parameter.output(0).any_name: parameter for parameter in decoder.get_parameters()}
    inputs["input_ids"] = named(embeddings.get_parameters()[0], "input_ids")
    replace_input(inputs.pop("inputs_embeds"), embeddings.get_results()[0].input_value(0))
    if (axes := inputs.get("position_ids")) and len(axes.partial_shape) == 3:
        # Text has the same position on each of M-RoPE's axes.
        inputs["position_ids"] = flat = named(ops.parameter([-1, -1], np.int64), "position_ids")
        replace_input(axes, ops.concat([ops.unsqueeze(flat, 0)] * axes.partial_shape[0].get_length(), 0).output(0))
    joined = ov.Model(decoder.get_results(), decoder.get_sinks(), list(inputs.values()))
    ov.save_model(joined, folder / EXPORTED_MODEL, compress_to_fp16=False)
