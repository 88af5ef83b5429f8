"""The calls that make up a block of routed experts in the CPU form."""

import math

import numpy as np

from ovserve.graphs.forms.cpu_buffers import Activation, Rows, Workspace
from ovserve.graphs.forms.form import ExpertWeights
from ovserve.graphs.kernels import experts, rowwise
from ovserve.graphs.kernels.linear import MAX_BLOCK
from ovserve.graphs.kernels.program import Program
from ovserve.graphs.kernels.tiles import BLOCK_TRAILER
from ovserve.graphs.specs import Experts
from ovserve.graphs.weights import Matrix, Tensor

_ABSENT = np.empty(0)


class CpuExperts:
    def __init__(self, spec: Experts, step_tokens: int, program: Program, workspace: Workspace) -> None:
        self._spec, self._program, self._workspace = spec, program, workspace
        most = step_tokens * spec.top_k
        self._slots = Rows(most, program.count(), program.count())
        self._unit_count, self._once = program.count(), program.count()
        self._once.set(1)
        self._chosen, self._slot_of_choice, self._token_of_slot = np.zeros((3, most), np.int32)
        self._own_slot = np.arange(most, dtype=np.int32)
        self._mixture = np.zeros(most, np.float32)
        self._units = np.zeros((experts.most_units(most, spec.count), experts.UNIT_FIELDS), np.int32)

    def feed(self, tokens: int) -> None:
        self._slots.set(tokens * self._spec.top_k)
        self._unit_count.set(experts.most_units(tokens * self._spec.top_k, self._spec.count))

    def add(self, x: Activation, logits: Activation, weights: ExpertWeights, residual: Activation) -> None:
        add, top, count = self._program.add, self._spec.top_k, self._spec.count
        route = experts.route(top, self._spec.renormalise)
        add(route, x.rows.count, 1, logits.buffer, logits.stride, count, self._chosen, self._mixture)
        tables = (self._chosen, self._slot_of_choice, self._token_of_slot, self._units)
        add(experts.sort_slots(top), self._once, 1, self._slots.count, self._unit_count, count, *tables)

        prepared: dict[object, np.ndarray] = {}
        gates = self._project(x, self._token_of_slot, weights.gate, prepared)
        values = self._project(x, self._token_of_slot, weights.up, prepared)
        gating = (gates.buffer, gates.stride, gates.width)
        add(rowwise.gate("silu", False), self._slots.count, 1, values.buffer, values.stride, *gating)
        results = self._project(values, self._own_slot, weights.down, {})
        mixing = (self._slot_of_choice, self._mixture, results.buffer)
        add(experts.combine(top), x.rows.count, 1, *mixing, residual.buffer, residual.stride, residual.width)

    def _project(
        self, x: Activation, rows: np.ndarray, matrix: Matrix, prepared: dict[object, np.ndarray]
    ) -> Activation:
        isa, bits, depth, asymmetric = self._workspace.isa, matrix.bits, matrix.columns, matrix.zeros is not None
        block = math.gcd(MAX_BLOCK, depth // matrix.groups) if matrix.scales and not self._workspace.exact else 0
        if (key := (bits, block)) not in prepared:
            row_bytes = depth // block * (block + BLOCK_TRAILER) if block else 4 * depth
            prepared[key] = inputs = self._workspace.buffer((self._slots.most, row_bytes), np.int8)
            source = (self._units, x.buffer, x.stride, rows, depth)
            prepare = experts.prepare(isa.name, bits, block)
            self._program.add(prepare, self._unit_count, 1, *source, inputs, inputs)

        out = self._workspace.activation(matrix.rows // self._spec.count, self._slots)
        panels = out.width // isa.panel
        if block:
            function = experts.integer_experts(isa.name, bits, block, asymmetric)
        else:
            function = experts.float_experts(isa.name, bits, asymmetric)
        stored = [_data(part) for part in (matrix.values, matrix.scales, matrix.zeros)]
        sizes = (panels, depth, matrix.groups, out.buffer, out.stride)
        self._program.add(function, self._unit_count, panels, self._units, prepared[key], *stored, *sizes)
        return out


def _data(tensor: Tensor | None) -> np.ndarray:
    return tensor.values if tensor else _ABSENT
