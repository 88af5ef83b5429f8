"""The cluster file, and the arithmetic that places replicas and requests."""

import numpy as np
import pytest

from ovserve import ModelError
from ovserve.cluster.affinity import Hint, ReplicaState, prefix_hashes, rank, resumable_lengths
from ovserve.cluster.config import TOPOLOGIES, Cluster, Role, even_share, read_cluster
from ovserve.cluster.hints import prompt_hint
from ovserve.common.events import Image, Prompt
from tests.support.models import ROOT

KEYS = np.arange(5000)


def test_there_is_an_example_of_each_topology():
    examples = [read_cluster(path) for path in (ROOT / "configs/clusters").iterdir()]
    assert sorted(example.topology for example in examples) == sorted(TOPOLOGIES)


def test_a_file_from_notepad_with_a_model_beside_it(tmp_path):
    (tmp_path / "mój model").mkdir()
    text = 'model = "mój model"\ntopology = "p/d"\n[decode]\ndevice = "gpu"\nmemory_limit = "12 GiB"\n'
    (file := tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    cluster = read_cluster(file)
    assert (cluster.model, list(cluster.roles)) == (str(tmp_path / "mój model"), ["decode", "prefill"])
    assert cluster.roles["decode"].settings["memory_limit"] == 12 << 30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('topology = "ring"', "must be one of aggregated, routed"),
        ('topology = "routed"\n[prefill]', r"routed has no \[prefill\]"),
        ('topology = "P/D"\n[decode]\nreplica = 2', "unknown field `replica`"),
        ('topology = "P/D"\n[decode]\nreplicas = 0', "decode.replicas"),
        ('topology = "P/D"\n[decode]\nreplicas = 3\nmax_replicas = 2', "less than `replicas`"),
        ('topology = "P/D"\n[decode]\ncache_limit = "lots"', "'lots' is not a size"),
        ('topology = "P/D"\naddress = ""', "address"),
        ("topology: routed", "line 2"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (file := tmp_path / "c.toml").write_text(f'model = "m"\n{text}')
    with pytest.raises(ModelError, match=cause):
        read_cluster(file)


@pytest.mark.parametrize(("nodes", "replicas", "cpus"), [([16, 16], 3, 8), ([64, 8], 2, 8), ([2], 3, 0.66), ([], 4, 1)])
def test_replicas_share_the_nodes_evenly(nodes, replicas, cpus):
    assert even_share(nodes, Cluster("m", "routed", combined=Role(replicas=replicas))) == cpus


def holding(name, *lengths, keys=KEYS, salt="", load=0):
    return ReplicaState(name, frozenset(prefix_hashes(keys, salt, lengths)), load, batch=8)


def best(hint, *replicas):
    return rank(hint, list(replicas))[0].name


def test_the_longest_saved_prefix_wins_unless_its_replica_is_busy_full_or_lost():
    hint, idle = Hint(KEYS[:4000]), holding("idle")
    assert best(hint, idle, holding("short", 100), holding("long", 50, 1000), holding("past it", 4500)) == "long"
    assert [best(hint, idle, holding("busy", 1000, load=load)) for load in (3, 4)] == ["busy", "idle"]
    assert best(hint, holding("full", 3900, load=8), idle) == "idle"
    assert best(Hint(KEYS, avoid=("lost",)), holding("lost", 3900), holding("full", load=8)) == "full"
    assert best(hint, idle, holding("another tenant's", 1000, salt="x")) == "idle"


def test_without_recurrent_state_part_of_an_entry_counts():
    hint = Hint(np.append(KEYS[:600], [1, 2]))
    found = [
        best(hint, holding("none"), holding("some", *resumable_lengths(2000, any_prefix=a))) for a in (False, True)
    ]
    assert found == ["none", "some"]


def test_images_of_one_size_are_told_apart():
    red, blue = (prompt_hint(Prompt([7] * 40, (Image(2, 4, 4, bytes([n]) * 32, b""),)), "") for n in (1, 2))
    assert best(blue, holding("red", 40, keys=red.keys), holding("blue", 40, keys=blue.keys)) == "blue"
