import numpy as np
import psutil

import ovserve
from ovserve.engine.block_table import BlockTable
from ovserve.engine.execution.batching import build_batch
from ovserve.engine.execution.paged_segment import split_blocks
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.system import machine


def test_caches_are_touched_only_as_used(repository, smol, llm):
    before = psutil.Process().memory_info()
    with ovserve.LLM(smol.name, repository.root) as loaded:
        loaded.chat("Hello", max_tokens=8)
        after = psutil.Process().memory_info()
    assert after.vms - before.vms > 2 << 30
    assert after.rss - before.rss < 400 << 20


def test_a_containers_limits_count(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/pod/app\n")
    (tmp_path / "pod/app").mkdir(parents=True)
    (tmp_path / "pod/app/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("5000\n")
    (tmp_path / "pod/memory.stat").write_text("anon 1200\nfile 3000\n")
    (tmp_path / "pod/app/cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUP", tmp_path / "own")
    assert (machine.available_memory(), machine.available_cores()) == (3800, 1)


def test_block_tables_for_a_gpus_smaller_blocks():
    first, second = Sequence([0] * 40, 0, {0: BlockTable([3, 1])}, 1), Sequence([0] * 17, 0, {0: BlockTable([5])}, 2)
    chunks = [Chunk(first, 30, 10), Chunk(second, 0, 17)]
    blocks, begins = split_blocks(build_batch(chunks).tables[0], np.array([40, 17]), 16)
    assert (blocks.tolist(), begins.tolist()) == ([6, 7, 2, 10, 11], [0, 3, 5])
