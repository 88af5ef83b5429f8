"""Loads a model by its plan, and plans again when the GPU lets a stage down."""

import logging
from dataclasses import dataclass, field, replace

from ovserve.engine.execution.paged_segment import CompileError
from ovserve.engine.runner import Runner
from ovserve.engine.stored_model import StoredModel
from ovserve.placement import gpu_cache
from ovserve.placement.builder import Builder
from ovserve.placement.cache_sizes import WORKING_CONTEXT
from ovserve.placement.canaries import process
from ovserve.placement.canaries.trials import Finding, Trial, is_short_of_memory, trials_of
from ovserve.placement.plan import Plan
from ovserve.placement.planner import Planner

logger = logging.getLogger(__name__)


@dataclass
class Loader:
    stored: StoredModel
    planner: Planner
    recheck: bool = False  # run the trials even if an earlier load has
    findings: dict[str, Finding] = field(default_factory=dict)  # by the subject of each trial that decided the plan

    def load(self) -> tuple[Runner, Plan]:
        runner, plan = None, self.planner.plan()
        if plan.uses_gpu:
            runner, plan = self._load_on_gpu(plan)
        # A GPU reports its total memory, and not what other programs have left of it.
        if not runner and any(is_short_of_memory(finding.failure or "") for finding in self.findings.values()):
            logger.warning("The GPU was short of memory, so it is tried again with the smallest caches.")
            self.planner.granted, self.planner.banned, self.findings = 1, {}, {}
            if (config := self.planner.config).context_ceiling and config.context_length:
                self.planner.config = replace(config, context_length=min(config.context_length, WORKING_CONTEXT))
            runner, plan = self._load_on_gpu(self.planner.plan())
        for reason, names in plan.reasons().items():
            logger.warning("%d of %d stages run on the CPU: %s.", len(names), len(plan.stages), reason)
        return runner or Builder(self.stored, self.planner.host).runner(plan), plan

    def _load_on_gpu(self, plan: Plan) -> tuple[Runner | None, Plan]:
        device = self.planner.accelerator
        assert device
        with gpu_cache.opened(self.stored.manifest.digest, device.hardware, exact=device.exact) as cache:
            if self.recheck:
                cache.verdict.findings.clear()
            builder = Builder(self.stored, self.planner.host, device, cache.stages)
            if not (plan := self._prove(plan, builder, cache)).uses_gpu:
                return None, plan
            try:
                runner = builder.runner(plan)
            except CompileError as error:
                self.findings["loading"] = failed = Finding(None, f"the GPU failed while loading ({error.reason})")
                return None, self._ban(plan, None, failed)
            cache.save()
        return runner, plan

    def _prove(self, plan: Plan, builder: Builder, cache: gpu_cache.GpuCache) -> Plan:
        """A plan whose trials have all passed."""
        known, earlier = cache.verdict.findings, set(cache.verdict.findings)
        while trial := next((t for t in trials_of(plan) if t.key not in known or known[t.key].failure), None):
            if trial.key not in known:
                self._examine([t for t in trials_of(plan) if t.key not in known], plan, builder, cache)
                continue
            self.findings[trial.subject] = known[trial.key]
            if trial.key in earlier:
                logger.warning(
                    "The GPU failed a check with driver %s. `ovserve check` tries again.", cache.verdict.driver
                )
            plan = self._ban(plan, trial, known[trial.key])
        self.findings |= {trial.subject: known[trial.key] for trial in trials_of(plan)}
        return plan

    def _examine(self, trials: list[Trial], plan: Plan, builder: Builder, cache: gpu_cache.GpuCache) -> None:
        logger.warning("Compiling for %s and checking its results, which later loads won't need.", cache.verdict.gpu)
        findings = process.examine(builder, plan, trials)
        cache.verdict.findings.update(zip((trial.key for trial in trials), findings, strict=False))
        if findings[-1].failure:  # it may have ended in the middle of a file
            cache.prune()
        cache.save()

    def _ban(self, plan: Plan, trial: Trial | None, finding: Finding) -> Plan:
        """Trials sample only a few shapes, so a GPU that is once wrong is trusted with nothing."""
        stages = [trial.stage] if trial and trial.stage and finding.contained else plan.stages
        self.planner.banned = {stage.kind: str(finding.failure) for stage in stages} | dict(self.planner.banned)
        return self.planner.plan()
