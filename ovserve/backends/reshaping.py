"""The names, shapes and layouts that an operator gives a classic model's tensors, in OVMS's notation."""

from collections.abc import Mapping
from pathlib import Path

from ovserve.backends.compiling import WholeModel
from ovserve.common.config import ClassicConfig
from ovserve.common.manifest import read_record
from ovserve.errors import ModelError, reason_for
from ovserve.graphs.runtime import ov

_MAPPING = "mapping_config.json"


def read_renames(folder: Path) -> dict[str, str]:
    sides = read_record(folder / _MAPPING, dict[str, dict[str, str]]) if (folder / _MAPPING).is_file() else {}
    return sides.get("inputs", {}) | sides.get("outputs", {})


def port_name(port: ov.Output, renames: Mapping[str, str]) -> str:
    names = sorted(port.names) or [port.node.friendly_name]
    return next((renames[name] for name in names if name in renames), port.any_name if port.names else names[0])


def adapt_inputs(whole: WholeModel, renames: Mapping[str, str], settings: ClassicConfig) -> None:
    inputs = [port_name(port, renames) for port in whole.model.inputs]
    try:
        if layouts := _by_input(settings.layout, inputs, "layout"):
            steps = ov.preprocess.PrePostProcessor(whole.model)
            for index, layout in layouts.items():
                sent, _, own = layout.upper().partition(":")
                steps.input(index).tensor().set_layout(ov.Layout(sent))
                steps.input(index).model().set_layout(ov.Layout(own or sent))
            whole.model = steps.build()
        ports = whole.model.inputs
        if shapes := _by_input(settings.shape, inputs, "shape"):
            whole.model.reshape({index: _shape(shape, ports[index]) for index, shape in shapes.items()})
        elif settings.batch_size not in (None, 0, "0"):
            batch = _size(str(settings.batch_size))
            whole.model.reshape({n: ov.PartialShape([batch, *list(p.partial_shape)[1:]]) for n, p in enumerate(ports)})
    except RuntimeError as error:
        raise ModelError(f"The model doesn't take that shape, batch_size or layout ({reason_for(error)}).") from error


def _by_input(value: str | dict[str, str] | None, inputs: list[str], option: str) -> dict[int, str]:
    if not value:
        return {}
    named = (
        dict.fromkeys(inputs if len(inputs) == 1 or value == "auto" else [""], value)
        if isinstance(value, str)
        else value
    )
    if set(named) - set(inputs):
        raise ModelError(f"`{option}` must name the model's inputs, which are {', '.join(inputs)}.")
    return {inputs.index(name): text for name, text in named.items()}


def _shape(text: str, port: ov.Output) -> ov.PartialShape:
    sizes = ["auto"] * len(port.partial_shape) if text == "auto" else text.strip(" ()[]").split(",")
    return ov.PartialShape(list(map(_size, sizes)))


def _size(text: str) -> ov.Dimension:
    return ov.Dimension(text.strip().replace("auto", "-1").replace(":", ".."))
