"""`check`: shows an owner whether a model is right, within its plan, and how fast, on their device."""

import os
import time
from argparse import Namespace

from ovserve.backends.native import NativeBackend
from ovserve.backends.opening import open_backend
from ovserve.bench.load import SAMPLING, WORKLOADS, Workload
from ovserve.bench.prompts import unique_prompt
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import collect
from ovserve.cli.common import given_fields, print_table
from ovserve.cli.plan import print_plan
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.engine.engine import Engine
from ovserve.engine.handoff import RemoteWorkers
from ovserve.errors import ModelError, format_size
from ovserve.placement import gpus
from ovserve.repository.repository import Repository
from ovserve.system.machine import usable_memory
from ovserve.worker.watchdog import held_memory

_MEMORY_MARGIN = 1.15


def check(options: Namespace) -> None:
    settings = EngineConfig(**given_fields(options, EngineConfig))
    backend = open_backend(Repository(options.repo).resolve(options.model), ModelConfig(generation=settings))
    if not isinstance(backend, NativeBackend):
        raise ModelError(f"{options.model} doesn't run on ovserve's own engine, which is what this checks.")
    stored, loader, started = backend.stored, backend.loader(usable_memory(settings.memory_limit)), time.monotonic()
    loader.recheck = True
    runner, plan = loader.load()
    rows = [("load", f"{time.monotonic() - started:.1f} s", "")]
    rows.append(("CPU kernels", isa.name if (isa := loader.planner.host.isa) else "none: OpenVINO's ops", ""))
    print_plan(plan)

    gpu = device.hardware if (device := loader.planner.accelerator) else None
    if gpu and loader.findings:
        rows.append(("GPU driver", gpus.driver_version(gpu), ""))
    for subject, finding in loader.findings.items():
        result = finding.failure or f"error against the CPU {finding.error:.4f}"
        rows.append((f"GPU, {subject.removeprefix('its ')}", result, _verdict(not finding.failure)))
    for memory in plan.memories:
        used = gpus.used_memory(gpu) if gpu and memory.name == "GPU" else held_memory(os.getpid())
        figure = f"{format_size(used)} of {format_size(memory.loaded)} planned"
        rows.append((f"{memory.name} after loading", figure, _verdict(used <= memory.loaded * _MEMORY_MARGIN)))

    model = LoadedModel(
        stored.folder, Engine(stored, runner, plan.capacity, plan.context_length, settings, RemoteWorkers()), settings
    )
    try:
        rows += [(f"speed, {name}", _speed(model, workload), "") for name, workload in WORKLOADS.items()]
    finally:
        model.close()
    print()
    print_table([("CHECK", "VERDICT", "RESULT"), *((name, verdict, result) for name, result, verdict in rows)])
    if any(verdict == _verdict(False) for *_, verdict in rows):
        raise ModelError("A check failed.")


def _verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def _speed(model: LoadedModel, workload: Workload) -> str:
    length = min(workload.prompt_tokens, model.engine.context_length // 2)
    prompts = [model.tokenizer.encode(unique_prompt(length))[:length] for _ in range(workload.clients)]
    options, started = SAMPLING | {"max_tokens": workload.output_tokens, "ignore_eos": True}, time.perf_counter()
    usage = collect(model.complete(prompts, options).stream()).usage
    seconds = time.perf_counter() - started
    if workload.output_tokens == 1:
        return f"{usage.prompt_tokens / seconds:.1f} prompt tokens/s"
    return f"{usage.completion_tokens / seconds:.1f} tokens/s"
