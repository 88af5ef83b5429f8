"""The form that computes at once, on arrays, for one sequence that starts from nothing. Calibration runs on it."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ovserve.graphs.forms.form import DeltaNetWeights, ExpertWeights, ModelShape
from ovserve.graphs.forms.graph import angle_inputs
from ovserve.graphs.forms.stored import StoredForm
from ovserve.graphs.runtime import core, ov
from ovserve.graphs.specs import ActivationName, Attention, DeltaNet, Experts
from ovserve.graphs.weights import Matrix, Tensor

Array = np.ndarray
_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}


class EagerForm:
    """Products are NumPy's, a slice of rows at a time. Every other op is the stored form's, compiled alone."""

    embedded: Array

    def __init__(self, model: ModelShape) -> None:
        self._model = model
        self._compiled: dict[str, tuple[ov.CompiledModel, int]] = {}

    def rows(self, x: Array, matrix: Matrix) -> Iterator[Array]:
        """The matrix in float32, in consecutive slices. `x` is what they are about to be multiplied with."""
        yield matrix.decompress() * (matrix.input_scales.values if matrix.input_scales else 1)

    def expert_rows(self, weights: ExpertWeights, count: int) -> Iterator[Array]:
        """The gate, up and down matrices of each expert in turn."""
        for expert in range(count):
            for matrix in (weights.gate, weights.up, weights.down):
                yield matrix.decompress(slice(expert * matrix.rows // count, (expert + 1) * matrix.rows // count))

    def linear(self, x: Array, matrix: Matrix, residual: Array | None) -> Array:
        product, first = np.empty((len(x), matrix.rows), np.float32), 0
        for rows in self.rows(x, matrix):
            product[:, first : first + len(rows)] = x @ rows.T
            first += len(rows)
        return product if residual is None else residual + product

    def experts(self, x: Array, logits: Array, weights: ExpertWeights, spec: Experts, residual: Array) -> Array:
        mixture, chosen = self._run("route", logits, spec)
        total, rows = residual.copy(), self.expert_rows(weights, spec.count)
        for expert, (gate, up, down) in enumerate(zip(rows, rows, rows, strict=True)):
            tokens, ranks = np.nonzero(chosen == expert)
            half = x[tokens] @ gate.T / 2
            gated = half * (1 + np.tanh(half)) * (x[tokens] @ up.T)  # SiLU, in a form that can't overflow
            total[tokens] += mixture[tokens, ranks, None] * (gated @ down.T)
        return total

    def cleared(self, residual: Array) -> Array | None:
        return None

    def end_block(self) -> None:
        """Arrays are freed when they are dropped."""

    def add(self, x: Array, other: Array) -> Array:
        return x + other

    def add_bias(self, x: Array, bias: Tensor) -> Array:
        return x + bias.values

    def scale(self, x: Array, factors: Tensor | float) -> Array:
        return x * (factors.values if isinstance(factors, Tensor) else np.float32(factors))

    def rms_norm(self, x: Array, gain: Tensor) -> Array:
        return self._run("rms_norm", x, gain)[0]

    def rotate(self, x: Array, spec: Attention) -> Array:
        return self._run("rotate", x, spec)[0]

    def gate(self, x: Array, gates: Array, activation: ActivationName) -> Array:
        return self._run("gate", x, gates, activation)[0]

    def attention(self, queries: Array, keys: Array, values: Array, spec: Attention, layer: int) -> Array:
        return self._run("attention", queries, keys, values, spec, 0)[0]

    def delta_net(
        self, qkv: Array, z: Array, a: Array, b: Array, weights: DeltaNetWeights, spec: DeltaNet, layer: int
    ) -> Array:
        return self._run("delta_net", qkv, z, a, b, weights, spec, 0)[0]

    def _run(self, operation: str, *arguments: Any) -> list[Array]:
        """Weights are inputs too, so one compiled graph serves every layer."""
        form, given, constants = StoredForm(self._model), dict[str, Array](), list[object]()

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
            constants.append(value)
            return value

        inputs = list(map(symbolic, arguments))
        if (key := repr((operation, [array.shape for array in given.values()], constants))) not in self._compiled:
            results = getattr(form, operation)(*inputs)
            named = {
                f"result{n}": result for n, result in enumerate(results if isinstance(results, tuple) else [results])
            }
            self._compiled[key] = core().compile_model(form.finish(operation, **named), "CPU", _PROPERTIES), len(named)
        compiled, count = self._compiled[key]
        given |= angle_inputs(self._model, np.tile(np.arange(len(arguments[0])), (3, 1)))
        states = {port.any_name: np.zeros(port.partial_shape.get_min_shape(), np.float32) for port in compiled.inputs}
        arrays = {name: given.get(name, empty) for name, empty in states.items()}
        outputs = compiled.create_infer_request().infer(arrays, share_inputs=True, share_outputs=True)
        compiled.release_memory()  # or each operation would keep its own buffers
        return [outputs[index] for index in range(count)]
