"""Runs one operation of the stored form on arrays, for a sequence that starts from nothing."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from ovserve.graphs.architecture import Architecture
from ovserve.graphs.forms.form import DeltaNetWeights
from ovserve.graphs.forms.stored import StoredForm
from ovserve.graphs.runtime import core, ov
from ovserve.graphs.weights import Tensor

_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}


class EagerOperations:
    def __init__(self, model: Architecture) -> None:
        self._model = model
        self._compiled: dict[str, tuple[ov.CompiledModel, int]] = {}

    def run(self, operation: str, *arguments: Any, **options: Any) -> list[np.ndarray]:
        """Weights are inputs too, so one compiled graph serves every layer."""
        form, given = StoredForm(self._model), dict[str, np.ndarray]()

        def symbolic(value: Any) -> Any:
            name = f"argument{len(given)}"
            if isinstance(value, np.ndarray):
                given[name] = value
                return form.input(name, [-1, value.shape[1]])
            if isinstance(value, Tensor):
                given[name] = value.values
                return replace(value, name=name)
            if isinstance(value, DeltaNetWeights):
                return DeltaNetWeights(*(symbolic(getattr(value, field.name)) for field in fields(value)))
            return value

        inputs = list(map(symbolic, arguments))
        if (key := repr((operation, [array.shape for array in given.values()], options))) not in self._compiled:
            results = getattr(form, operation)(*inputs, **options)
            named = {
                f"result{n}": result for n, result in enumerate(results if isinstance(results, tuple) else [results])
            }
            self._compiled[key] = core().compile_model(form.finish(operation, **named), "CPU", _PROPERTIES), len(named)
        compiled, count = self._compiled[key]
        given["cos"], given["sin"] = self._model.attention.angles(np.tile(np.arange(len(arguments[0])), (3, 1)))
        states = {port.any_name: np.zeros(port.partial_shape.get_min_shape(), np.float32) for port in compiled.inputs}
        arrays = {name: given.get(name, empty) for name, empty in states.items()}
        outputs = compiled.create_infer_request().infer(arrays, share_inputs=True, share_outputs=True)
        compiled.release_memory()  # or each operation would keep its own buffers
        return [outputs[index] for index in range(count)]
