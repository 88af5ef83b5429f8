"""Staged loading and its canaries, with OpenVINO's CPU plugin standing in for a GPU."""

import json
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest

import ovserve
from ovserve.cli.main import main
from ovserve.engine.execution.paged_segment import CompiledStage, CompileError, PagedSegment
from ovserve.placement import builder, gpu_cache
from ovserve.placement.canaries import examiner, process, reference
from ovserve.placement.devices.cpu import CpuDevice
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.gpus import Gpu
from ovserve.repository.gpu_files import forget_gpu_files
from tests.support.models import DIRECT

STAND_IN = Gpu("stand-in", 8 << 30, 4 << 30, hw_matmul=True, shares_ram=False, device="CPU")
LINEAR, FULL = "experts + linear_attention", "experts + full_attention"
EXAMINE_IN_A_CHILD = process.examine


@pytest.fixture(scope="module")
def staged(repository, moe_source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ovserve.graphs.stages._MAX_STAGE_LAYERS", 1)
        return repository.pull(str(moe_source), "moe-staged")


class Bench:
    """The stand-in, with its trials in this process, where a test can spoil them."""

    def __init__(self, patch, folder):
        self.patch, self.folder = patch, folder
        self.compiled, self.tried, self.switched, self.driver = [], [], False, "1.0"
        self._own = set()
        patch.setattr(builder, "CompiledStage", self._compile)
        patch.setattr(process, "examine", self._examine)
        patch.setattr(examiner, "wait_for_kernels", lambda: setattr(self, "switched", True))
        patch.setattr("ovserve.repository.gpu_files.user_cache_path", lambda _: folder)
        patch.setattr(gpu_cache, "driver_version", lambda _: self.driver)
        patch.setattr("ovserve.placement.gpus.driver_version", lambda _: self.driver)
        patch.setattr("ovserve.placement.gpus.used_memory", lambda _: 0)
        patch.setattr("ovserve.backends.native.find_gpu", lambda _: STAND_IN)
        # A CPU with bfloat16 would use it, and round far more than a GPU's float16.
        patch.setattr(GpuDevice, "target", lambda _, cache: CpuDevice(exact=True).target(cache))

    def _compile(self, stored, stage, *arguments):
        self.compiled.append(stage.name)
        self._own.add(compiled := CompiledStage(stored, stage, *arguments))
        return compiled

    def _examine(self, parent, plan, trials):
        findings = list(examiner.Examiner(replace(parent, _compiled={}), plan).examine(trials))
        self.tried += [trial.stage.name if trial.stage else "whole" for trial in trials[: len(findings)]]
        return findings

    def holds(self, segment, name):
        return any(r._stage in self._own and r._stage.stage.name == name for r in segment._requests)

    def spoil(self, name, change):
        """`change` gets the step's batch, and its last output to alter in place."""
        forward = PagedSegment.forward

        def spoiled(segment, batch, hidden):
            *others, last = forward(segment, batch, hidden)
            if self.holds(segment, name):
                change(batch, last := last.copy())
            return *others, last

        self.patch.setattr(PagedSegment, "forward", spoiled)

    def verdict(self):
        return json.loads(next(self.folder.glob("gpu/*/*/verdict.json")).read_bytes())


@pytest.fixture
def bench(monkeypatch, tmp_path):
    return Bench(monkeypatch, tmp_path)


def segments(version, **settings):
    """Load, check an answer, and give the kind of each segment."""
    with ovserve.LLM(version.folder, context_length=512, **settings) as llm:
        assert [choice.text for choice in llm.chat("Count from 8 to 11", n=2, **DIRECT).choices] == ["8, 9, 10, 11"] * 2
        return [type(segment).__name__ for segment in llm._model.engine._runner.segments]


def negate_last_token(when):
    def change(batch, values):
        values[-1:] *= -1 if when(batch) else 1

    return change


def test_a_verdict_names_its_driver_and_holds_until_that_changes(staged, bench):
    trials = ["layers_000", "layers_003", "head", "whole"]
    assert (segments(staged), segments(staged), bench.tried) == (["PagedSegment"], ["PagedSegment"], trials)
    assert (bench.verdict()["driver"], len(bench.verdict()["files"])) == ("1.0", 5)
    bench.driver = "2.0"
    assert (segments(staged), bench.tried, bench.verdict()["driver"]) == (["PagedSegment"], 2 * trials, "2.0")
    forget_gpu_files(staged.manifest.digest)
    assert not list(bench.folder.glob("gpu/*"))


def test_a_damaged_cache_is_made_again(staged, bench):
    segments(staged)
    for path in bench.folder.glob("gpu/*/*/stages/*"):
        path.chmod(0o600)
        path.write_bytes(path.read_bytes()[:-50_000] + bytes(50_000))
    assert segments(staged) == ["PagedSegment"]
    next(bench.folder.glob("gpu/*/*/verdict.json")).write_bytes(bytes(100))
    assert (segments(staged), bench.tried.count("whole")) == (["PagedSegment"], 2)


def test_a_cache_that_cant_be_written_costs_only_time(staged, bench):
    (bench.folder / "gpu").touch()
    assert segments(staged) == ["PagedSegment"]


def test_without_xmx_auto_takes_the_cpu_and_an_explicit_gpu_gathers(staged, bench, monkeypatch, caplog):
    monkeypatch.setattr("ovserve.backends.native.find_gpu", lambda _: replace(STAND_IN, hw_matmul=False))
    assert (segments(staged), bench.compiled) == (["CpuSegment"], [])
    assert "5 of 5 stages run on the CPU" in caplog.text
    assert "no XMX" in caplog.text
    monkeypatch.setattr("ovserve.placement.devices.gpu._GATHER_SCRATCH_BYTES", 1)  # one token in each step
    assert segments(staged, device="GPU") == ["PagedSegment"]
    assert f"{LINEAR}, gather experts, steps of 1" in bench.verdict()["findings"]


@pytest.mark.parametrize(("reason", "kept"), [("no kernel", True), ("CL_OUT_OF_RESOURCES", False)])
def test_a_canary_that_fails_to_compile_moves_its_kind(staged, bench, monkeypatch, caplog, reason, kept):
    record = builder.CompiledStage

    def failing(stored, stage, *arguments):
        if stage.name == "layers_003":
            raise CompileError("GPU", RuntimeError(reason))
        return record(stored, stage, *arguments)

    monkeypatch.setattr(builder, "CompiledStage", failing)
    assert segments(staged) == ["PagedSegment", "CpuSegment", "PagedSegment"]
    assert f"1 of 5 stages run on the CPU: its first {FULL} stage failed to compile ({reason})" in caplog.text
    assert (reason in str(bench.verdict())) == kept


@pytest.mark.parametrize("first_load", [True, False])
def test_a_card_that_another_program_uses_gets_smaller_caches(staged, bench, monkeypatch, caplog, first_load):
    def crowded(model, stages, capacity):
        if capacity.blocks[0].count > 100:
            raise CompileError("GPU", RuntimeError("CL_MEM_OBJECT_ALLOCATION_FAILURE"))
        return PagedSegment(model, stages, capacity)

    if not first_load:
        segments(staged)
    monkeypatch.setattr(builder, "PagedSegment", crowded)
    assert segments(staged) == ["PagedSegment"]
    assert "smallest caches" in caplog.text


def test_a_canary_that_takes_too_much_memory_moves_its_kind(staged, bench, monkeypatch, caplog):
    monkeypatch.setattr("ovserve.placement.gpus.used_memory", lambda _: (1 << 30) * ("layers_000" in bench.compiled))
    assert segments(staged) == ["CpuSegment", "PagedSegment"]
    assert f"{LINEAR} stage took 1.0 GiB" in caplog.text


FAULTS = {
    "a full chunk": lambda batch: len(batch.tokens) == 256,
    "a later chunk": lambda batch: batch.past[0] >= 256 and len(batch.tokens) > 16,
    "several new prompts": lambda batch: len(batch.past) > 1 and not batch.past.any(),
    "several decoding": lambda batch: len(batch.past) == len(batch.tokens) > 2,
    "decoding beside a prompt": lambda batch: len(batch.past) > 1 and batch.begins[1] == 1 < len(batch.tokens) - 3,
    "drafts": lambda batch: batch.intervals[0] == 1,
    "a single token": lambda batch: len(batch.tokens) == 1,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_token_in_any_kind_of_step_refuses_the_gpu(staged, bench, caplog, fault):
    bench.spoil("layers_000", negate_last_token(FAULTS[fault]))
    assert segments(staged) == ["CpuSegment"]
    assert f"5 of 5 stages run on the CPU: its first {LINEAR} stage disagrees with the CPU" in caplog.text


def test_a_fault_that_comes_with_later_kernels_refuses_the_gpu_for_later_loads_too(staged, bench, caplog):
    bench.spoil("layers_000", negate_last_token(lambda batch: bench.switched and len(batch.tokens) == 1))
    assert (segments(staged), segments(staged), bench.tried) == (["CpuSegment"], ["CpuSegment"], ["layers_000"])
    assert caplog.text.count("failed a check with driver 1.0") == 1


def test_a_token_that_is_wrong_with_only_one_text_is_no_fault(staged, bench):
    met = []

    def with_the_first_text(batch):
        met.append(batch.tokens.tolist())
        return met[-1] == met[0]

    bench.spoil("layers_000", negate_last_token(with_the_first_text))
    assert segments(staged) == ["PagedSegment"]


def test_near_ties_in_a_router_are_no_fault_but_other_choices_are(staged, bench, monkeypatch):
    def routing_with(lead):
        class Unsteady(reference._OtherWayOnTies):
            def __init__(self, architecture, gather_experts):
                super().__init__(architecture, lead)

        monkeypatch.setattr(builder, "PagedForm", Unsteady)
        forget_gpu_files(staged.manifest.digest)

    routing_with(0.4)
    monkeypatch.setattr(reference, "_TIE", 0.5)  # the toy has too few ties that matter at the real figure
    assert segments(staged) == ["PagedSegment"]
    routing_with(0.4)
    monkeypatch.setattr(reference, "_TIE", 0.05)
    assert segments(staged) == ["CpuSegment"]


@pytest.mark.parametrize("lost", ["block", "state"])
def test_a_fork_that_loses_its_prefix_refuses_the_gpu(staged, bench, monkeypatch, lost):
    forward, start = PagedSegment.forward, PagedSegment.__init__

    def without_copies(segment, *arguments):
        start(segment, *arguments)
        for tensor in segment.caches.values() if bench.holds(segment, "layers_003") else ():
            vars(tensor)["copy"] = lambda *_: None

    def without_snapshots(segment, batch, hidden):
        slots, first = batch.slots.copy(), batch.slot_begins[:-1]
        slots[first] *= (slots[first] == slots[first + 1]) | (not bench.holds(segment, "layers_000"))
        return forward(segment, replace(batch, slots=slots), hidden)

    monkeypatch.setattr(
        PagedSegment, *(("__init__", without_copies) if lost == "block" else ("forward", without_snapshots))
    )
    assert segments(staged) == ["CpuSegment"]


def test_an_overflow_deep_in_the_model_moves_everything(staged, bench, caplog):
    bench.spoil("layers_002", lambda _, values: values[0].fill(np.inf))
    assert segments(staged) == ["CpuSegment"]
    assert "its stage layers_002 gives values that aren't finite" in caplog.text


@pytest.mark.parametrize(
    ("ending", "message", "kept"),
    [
        ("import faulthandler; faulthandler._sigsegv()", "crashed the process", True),
        (f"import os; os.kill(os.getpid(), {signal.SIGTERM})", "ended early", False),
        (
            "import time, ovserve.placement.canaries.process as p; p._HANG_SECONDS = 0.1\n"
            "with p._ending_on_a_hang(): time.sleep(60)",
            "hung for",
            False,
        ),
    ],
    ids=["crash", "kill", "hang"],
)
def test_a_canary_that_ends_its_process_costs_only_the_gpu(staged, bench, monkeypatch, caplog, ending, message, kept):
    monkeypatch.setattr(process, "examine", EXAMINE_IN_A_CHILD)
    monkeypatch.setattr(process, "_COMMAND", [sys.executable, "-c", ending])
    assert segments(staged) == ["CpuSegment"]
    assert (message in caplog.text, message in str(bench.verdict())) == (True, kept)


def test_a_limit_too_small_is_refused_before_any_compile(staged, bench, monkeypatch):
    monkeypatch.setattr(builder, "CpuSegment", None)
    with pytest.raises(ovserve.ModelError, match="but has 100 MiB"):
        ovserve.LLM(staged.folder, memory_limit="100MiB")
    assert not bench.compiled


def test_check_tries_again_and_reports_each_comparison(staged, bench, monkeypatch, capsys):
    monkeypatch.setattr("ovserve.cli.check.held_memory", lambda _: 0)  # this process holds other tests' memory
    assert main(["check", str(staged.folder)]) == 0
    report = capsys.readouterr().out
    assert (report.count("error against the CPU"), report.count("tokens/s")) == (4, 3)
    bench.spoil("head", negate_last_token(lambda _: True))
    assert main(["check", str(staged.folder)]) == 1
    assert "FAILED" in capsys.readouterr().out
