"""The host: it runs any stage, on our kernels, or on OpenVINO's ops if they don't cover its instruction set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovserve.engine.execution.paged_cache import Target
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.kernels.isa import Isa, best_isa
from ovserve.placement.devices.device import Device
from ovserve.placement.plan import ExpertForm
from ovserve.placement.sizes import StageSize
from ovserve.system.machine import available_cores


@dataclass(frozen=True)
class CpuDevice(Device):
    kind = "CPU"
    runtime_bytes = 200 << 20  # Python, Numba and OpenVINO
    usual_step_tokens = 256

    isa: Isa | None = None
    threads: int | None = None

    @classmethod
    def here(cls, threads: int | None = None, *, exact: bool) -> "CpuDevice":
        return cls(exact, best_isa(), threads or available_cores())

    @property
    def float_type(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def runs_mtp(self) -> bool:
        return self.isa is not None

    def expert_form(self, stage: StageSize) -> ExpertForm | None:
        return ("mapped" if self.isa else "copied") if stage.experts else None

    def target(self, cache: Path | None = None) -> Target:
        return Target(
            "CPU", self._properties(cache) | ({"INFERENCE_NUM_THREADS": self.threads} if self.threads else {})
        )

    def workspace(self) -> Workspace | None:
        """For our kernels."""
        return Workspace(self.isa, self.threads or 1, self.kv_type, exact=self.exact) if self.isa else None
