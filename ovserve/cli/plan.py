"""`plan`."""

from argparse import Namespace
from dataclasses import replace

import msgspec

from ovserve.cli.common import given_fields, print_table
from ovserve.common.config import EngineConfig
from ovserve.converters.addresses import open_source
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError, format_size
from ovserve.graphs.kernels.isa import ISAS
from ovserve.placement import gpus, sizes
from ovserve.placement.plan import Plan
from ovserve.placement.planner import Planner
from ovserve.repository.repository import Repository
from ovserve.system import machine


def plan(options: Namespace) -> None:
    settings, stored = (
        EngineConfig(**given_fields(options, EngineConfig)),
        Repository(options.repo).stored(options.model),
    )
    if stored and stored.kind == "converted" and not options.precision:
        size = sizes.measure_stored(StoredModel(stored.folder))
    else:
        size = sizes.measure_source(open_source(str(stored.files) if stored else options.model), options.precision)

    if not options.profile:
        ram, gpu = machine.usable_memory(settings.memory_limit), gpus.find_gpu(settings.device)
    elif settings.device not in ("AUTO", "CPU", "GPU"):
        raise ModelError("With a profile, the device is AUTO, CPU or GPU.")
    else:
        # A profile stands for another machine, which may have more memory than this one.
        ram = settings.memory_limit or machine.available_memory()
        gpu = None if settings.device == "CPU" else gpus.read_profile(options.profile, ram)
    planner = Planner.here(size, settings, ram, gpu)
    if options.profile:  # whose CPU is taken to be one that our kernels cover
        planner.host = replace(planner.host, isa=ISAS["avx2"])
    result = planner.plan()
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(result), indent=1).decode())
    else:
        print_plan(result)


def print_plan(plan: Plan) -> None:
    print(f"GPU: {plan.gpu or 'none'}\n")
    stages = [
        (s.name, s.kind, s.device, s.experts or "-", *_sizes(s.weights, s.mapped, s.scratch)) for s in plan.stages
    ]
    print_table([("STAGE", "KIND", "DEVICE", "EXPERTS", "WEIGHTS", "MAPPED", "SCRATCH"), *stages])
    print()
    memories = [(m.name, *_sizes(m.available, m.loaded, m.peak, m.mapped, m.caches, m.total)) for m in plan.memories]
    print_table([("MEMORY", "AVAILABLE", "LOADED", "COMPILE PEAK", "MAPPED", "CACHES UP TO", "IN ALL"), *memories])
    print(f"\nIn all: loaded, mapped, and the caches of one client at {plan.working_context} tokens.")
    print(
        f"Context: {plan.context_length} tokens. Clients at once: {plan.clients}, sharing {plan.cache_tokens} tokens."
    )
    if vision := plan.memories[0].vision:
        print(f"Images take about {format_size(vision)} more RAM, from the first one on.")
    print(f"Structured output takes about {format_size(plan.memories[0].grammars)} more RAM, from its first use on.")
    for reason, names in plan.reasons().items():
        print(f"{len(names)} of {len(plan.stages)} stages run on the CPU: {reason}.")
    if (ram := plan.memories[0]).loaded + ram.mapped > ram.available:
        print("The mapped weights don't all fit in RAM, so some are read from disk as they are needed, which is slow.")


def _sizes(*counts: int) -> list[str]:
    return [format_size(count) if count else "-" for count in counts]
