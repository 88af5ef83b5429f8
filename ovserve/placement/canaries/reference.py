"""What a stage should give for a script, by OpenVINO's CPU plugin in float32, and how far a GPU is from that."""

from functools import cached_property

import numpy as np

from ovserve.engine.execution.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.forms.form import ExpertWeights
from ovserve.graphs.forms.graph import GraphForm, f32, ints, reshape, split, width
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.runtime import ops, ov
from ovserve.graphs.specs import Experts
from ovserve.graphs.stages import Stage
from ovserve.placement.canaries.script import Script
from ovserve.placement.devices.cpu import CpuDevice

# For any one token. Rounding to float16 and to 8-bit activations gives a few hundredths, and a fault about 1.
TOLERANCE = 0.15
# Experts tie if their logits are this close, in standard deviations of the token's logits.
_TIE = 0.05
# float16 rounds the residual stream too, however little a stage adds to it.
_RESIDUAL_SHARE = 0.02


class Reference:
    def __init__(self, stored: StoredModel, stage: Stage, script: Script, inputs: list[np.ndarray]) -> None:
        self._stored, self._stage, self._script, self._inputs = stored, stage, script, inputs
        self._expected = self._run(PagedForm(stored.architecture))
        # Layers change the residual stream little, so an error is measured against the change.
        given = np.concatenate(inputs) if stage.layers else np.zeros_like(self._expected)
        self._scale = _lengths(self._expected - given) + _RESIDUAL_SHARE * _lengths(given)

    def errors(self, outputs: list[np.ndarray]) -> np.ndarray:
        """For each token, less what a router's near ties explain."""
        distances = _lengths(np.concatenate(outputs) - self._expected)
        routed = any(layer.experts for layer in self._stage.specs(self._stored.architecture))
        if routed and (far := _relative(distances, self._scale) > TOLERANCE).any():
            distances = np.maximum(distances - far * 2 * self._effect_of_ties, 0)
        return _relative(distances, self._scale)

    @cached_property
    def _effect_of_ties(self) -> np.ndarray:
        """On each token, including what reaches it from the tokens before it."""
        return _lengths(self._run(_OtherWayOnTies(self._stored.architecture, _TIE)) - self._expected)

    def _run(self, form: PagedForm) -> np.ndarray:
        compiled = CompiledStage(self._stored, self._stage, CpuDevice(exact=True).target(), form)
        segment = PagedSegment(self._stored.architecture, [compiled], self._script.capacity)
        return np.concatenate(self._script.run(segment, self._inputs))


def relative_errors(outputs: list[np.ndarray], expected: list[np.ndarray]) -> np.ndarray:
    wanted = np.concatenate(expected)
    return _relative(_lengths(np.concatenate(outputs) - wanted), _lengths(wanted))


class _OtherWayOnTies(PagedForm):
    """Gives the best expert that wasn't chosen a little more, which changes the choice only where it is a near tie."""

    def __init__(self, architecture: Architecture, lead: float) -> None:
        super().__init__(architecture)
        self._lead = lead

    def _mix_experts(self, x: ov.Output, logits: ov.Output, weights: ExpertWeights, spec: Experts) -> ov.Output:
        logits = reshape(logits, -1, width(logits))
        if spec.top_k < width(logits):
            runner_up = split(ops.topk(logits, spec.top_k + 1, -1, "max", "value").output(0), spec.top_k, 1)[1]
            centred = ops.subtract(logits, ops.reduce_mean(logits, ints(-1), True))
            deviation = ops.sqrt(ops.reduce_mean(ops.multiply(centred, centred), ints(-1), True))
            nudged = ops.add(logits, ops.multiply(deviation, f32(self._lead)))
            logits = ops.select(ops.equal(logits, runner_up), nudged, logits).output(0)
        return GraphForm._mix_experts(self, x, logits, weights, spec)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1)


def _relative(distances: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Infinite for a token that has a value which isn't finite."""
    return np.nan_to_num(distances / (scale + 1e-30), nan=np.inf, posinf=np.inf)
