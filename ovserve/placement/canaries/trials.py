"""The trials that a plan must pass, and what they find."""

import hashlib
import re

from msgspec import Struct

from ovserve.placement.plan import Plan, StagePlan


class Trial(Struct, frozen=True):
    key: str  # all that its finding depends on, for one model on one GPU
    stage: StagePlan | None = None  # a canary, or with none the whole model

    @property
    def subject(self) -> str:
        return f"its first {self.stage.kind} stage" if self.stage else "the whole model"


class Finding(Struct, frozen=True, omit_defaults=True):
    error: float | None = None  # against the CPU
    failure: str | None = None
    contained: bool = False  # the failure casts no doubt on stages of other kinds
    lasting: bool = True  # the same trial would find the same again


def is_short_of_memory(failure: str) -> bool:
    """Another program may have been using the GPU."""
    return bool(re.search(r"OUT_OF_\w+|alloc", failure, re.IGNORECASE))


def trials_of(plan: Plan) -> list[Trial]:
    """The first stage of each kind on the GPU, and then the whole."""
    canaries: dict[str, Trial] = {}
    for stage in plan.stages:
        if stage.offloaded:
            key = f"{stage.kind}, {stage.experts or 'no'} experts, steps of {plan.capacity.step_tokens}"
            canaries.setdefault(key, Trial(key, stage))
    placement = hashlib.sha256(repr([(stage.device, stage.experts) for stage in plan.stages]).encode())
    return [*canaries.values(), Trial(f"whole model, placement {placement.hexdigest()[:16]}")] if canaries else []
