"""Staged loading, with OpenVINO's CPU plugin standing in for a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import ovserve
from ovserve.cli.main import main
from ovserve.engine.paged_segment import CompiledStage, CompileError, PagedSegment
from ovserve.placement import loader
from ovserve.placement.gpus import Gpu
from tests.support.models import DIRECT

STAND_IN = Gpu("stand-in", 8 << 30, 4 << 30, hw_matmul=True, shares_ram=False, device="CPU")
LINEAR, FULL = "experts + linear_attention", "experts + full_attention"


@pytest.fixture(scope="module")
def staged(repository, moe_source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ovserve.graphs.stages._MAX_STAGE_LAYERS", 1)
        return repository.pull(str(moe_source), "moe-staged")


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The names of the stages compiled for the GPU, in order."""
    names = []

    def record(stored, stage, *arguments, **options):
        names.append(stage.name)
        return CompiledStage(stored, stage, *arguments, **options)

    monkeypatch.setattr(loader, "CompiledStage", record)
    monkeypatch.setattr(loader, "_cache_folder", lambda: tmp_path)
    monkeypatch.setattr("ovserve.backends.native.find_gpu", lambda _: STAND_IN)
    monkeypatch.setattr("ovserve.placement.gpus.used_memory", lambda _: 0)
    return names


def segments(version, **settings):
    """Load, check an answer, and give the kind of each segment."""
    with ovserve.LLM(version.folder, **settings) as llm:
        assert [choice.text for choice in llm.chat("Count from 8 to 11", n=2, **DIRECT).choices] == ["8, 9, 10, 11"] * 2
        return [type(segment).__name__ for segment in llm._model.engine._runner.segments]


def spoil(monkeypatch, stage_name, change):
    forward = PagedSegment.forward

    def spoiled(self, batch, hidden):
        *others, last = forward(self, batch, hidden)
        return *others, change(last) if any(r._stage.stage.name == stage_name for r in self._requests) else last

    monkeypatch.setattr(PagedSegment, "forward", spoiled)


def test_canaries_load_first_and_a_later_load_skips_the_whole_comparison(staged, compiled, monkeypatch, tmp_path):
    on_cpu, original = [], loader.Loader._on_cpu
    monkeypatch.setattr(loader.Loader, "_on_cpu", lambda *given: on_cpu.append(given[1]) or original(*given))
    assert segments(staged) == ["PagedSegment"]
    assert compiled == ["layers_000", "layers_003", "head", "layers_001", "layers_002"]
    assert (len(on_cpu), len(list((tmp_path / "stages").iterdir()))) == (3 + 5, 5)
    assert segments(staged) == ["PagedSegment"]
    assert len(on_cpu) == 3 + 5 + 3


def test_without_xmx_auto_takes_the_cpu_and_an_explicit_gpu_gathers(staged, compiled, monkeypatch, caplog):
    monkeypatch.setattr("ovserve.backends.native.find_gpu", lambda _: replace(STAND_IN, hw_matmul=False))
    assert (segments(staged), compiled) == (["CpuSegment"], [])
    assert "5 of 5 stages run on the CPU" in caplog.text
    assert "no XMX" in caplog.text
    monkeypatch.setattr("ovserve.graphs.forms.graph.GraphForm._mix_experts", None)
    monkeypatch.setattr("ovserve.placement.planner._GATHER_SCRATCH_BYTES", 1)  # one token in each step
    assert segments(staged, device="GPU") == ["PagedSegment"]


def test_a_canary_that_fails_to_compile_moves_its_kind(staged, compiled, monkeypatch, caplog):
    record = loader.CompiledStage

    def failing(stored, stage, *arguments, **options):
        if stage.name == "layers_003":
            raise CompileError("GPU", RuntimeError("no kernel"))
        return record(stored, stage, *arguments, **options)

    monkeypatch.setattr(loader, "CompiledStage", failing)
    assert segments(staged) == ["PagedSegment", "CpuSegment", "PagedSegment"]
    assert f"1 of 5 stages run on the CPU: its first {FULL} stage failed to compile (no kernel)" in caplog.text


def test_a_canary_that_takes_too_much_memory_moves_its_kind(staged, compiled, monkeypatch, caplog):
    monkeypatch.setattr("ovserve.placement.gpus.used_memory", lambda _: (1 << 30) * ("layers_000" in compiled))
    assert segments(staged) == ["CpuSegment", "PagedSegment"]
    assert compiled == ["layers_000", "layers_003", "head"]
    assert f"{LINEAR} stage took 1.0 GiB" in caplog.text


def test_a_canary_that_disagrees_moves_its_kind(staged, compiled, monkeypatch, caplog):
    spoil(monkeypatch, "head", lambda scores: scores * 0.5)
    assert segments(staged) == ["PagedSegment", "CpuSegment"]
    assert "head stage disagrees with the CPU" in caplog.text


def test_an_overflow_deep_in_the_model_moves_everything(staged, compiled, monkeypatch, caplog):
    spoil(monkeypatch, "layers_002", lambda values: values + np.inf)
    assert segments(staged) == ["CpuSegment"]
    assert "disagrees with the CPU on a short passage" in caplog.text


def test_a_limit_too_small_is_refused_before_any_compile(staged, compiled, monkeypatch):
    monkeypatch.setattr(loader, "Host", None)
    with pytest.raises(ovserve.ModelError, match="but has 100 MiB"):
        ovserve.LLM(staged.folder, memory_limit="100MiB")
    assert not compiled


def test_check_reports_each_comparison(staged, compiled, monkeypatch, capsys):
    monkeypatch.setattr("ovserve.cli.check.held_memory", lambda _: 0)  # this process holds other tests' memory
    assert main(["check", str(staged.folder)]) == 0
    report = capsys.readouterr().out
    assert (report.count("error against the CPU"), report.count("tokens/s")) == (4, 3)
    spoil(monkeypatch, "head", lambda scores: -scores)
    assert main(["check", str(staged.folder)]) == 1
    assert "FAILED" in capsys.readouterr().out
