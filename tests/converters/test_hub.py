import shutil
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from huggingface_hub.utils import httpx

import ovserve
from ovserve.converters.addresses import open_source
from ovserve.converters.source import InterruptedPullError
from tests.support.checkpoints import LANGUAGE, SHARD, toy_tensors, weights_of
from tests.support.hub import COMMIT, command, run_cli
from tests.support.models import TOY, copy_toy, edit_json, unpack
from tests.support.server import eventually

WEIGHTS = (TOY / SHARD).read_bytes()
OTHER_COMMIT = "ab" * 20


@pytest.fixture
def fresh(tmp_path):
    return ovserve.Repository(tmp_path / "repo")


def test_the_test_hub_binds_addresses_to_ranges(hub):
    url, ranges = huggingface_hub.hf_hub_url("org/toy", SHARD), [{"Range": f"bytes={n}-9"} for n in (0, 1)]
    address = httpx.get(url, headers=ranges[0]).headers["Location"]
    assert [httpx.get(address, headers=headers).status_code for headers in ranges] == [206, 403]


def test_a_pull_by_id_records_its_source_and_keeps_no_download(hub, fresh, toy):
    done = run_cli("pull", "org/toy", "--repo", fresh.root, env=hub.environment | {"HF_TOKEN": "hf_made_up"})
    assert ("Pulled org/toy@1" in done.stdout, done.stderr) == (True, "")
    version = fresh.find("org/toy")
    assert (version.origin.source, version.origin.revision, weights_of(version)) == ("org/toy", COMMIT, weights_of(toy))
    assert [path.name for path in fresh.root.iterdir()] == ["org"]
    assert not any("torch" in request.headers["User-Agent"] for request in hub.requests)
    tokens = {(request.kind, request.headers["Authorization"]) for request in hub.requests}
    assert tokens == {("resolve", "Bearer hf_made_up"), ("api", "Bearer hf_made_up"), ("storage", None)}

    assert [(request.method, request.span) for request in hub.asked("resolve", SHARD)] == [("HEAD", None)]
    # Its 214 reads are joined.
    assert (len(hub.asked("resolve")) < 20, len(hub.asked("storage")) < 20, hub.refusals) == (True, True, 0)
    assert hub.weight_bytes_sent < 1.3 * len(WEIGHTS)


def test_an_exports_reads_are_joined_too(hub, fresh, tmp_path):
    hub.folders["org/export"] = folder = unpack("qwen3_moe", tmp_path / "export")
    assert weights_of(fresh.pull("org/export")) == weights_of(fresh.pull(str(folder)))
    assert len(hub.asked("storage")) < 10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "is gated"),
        ("org/absent", "doesn't offer it"),
        ("org/cut", "truncated"),
        ("org/odd", "not for text generation"),
        ("https://huggingface.co/org/toy/tree/v9", "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refused_pull_says_why_and_leaves_nothing(hub, fresh, tmp_path, name, message):
    hub.folders["org/odd"] = copy_toy(tmp_path / "odd", model_type="mamba")
    hub.folders["org/cut"] = copy_toy(tmp_path / "cut")
    (tmp_path / "cut" / SHARD).write_bytes(WEIGHTS[:-9])
    with pytest.raises(ovserve.ModelError, match=message):
        fresh.pull(name)
    assert (list(tmp_path.glob("repo/*")), hub.clock.now) == ([], 0)
    assert name == "org/cut" or not hub.weight_bytes_sent


@pytest.mark.parametrize(
    "ending", ["outage", *(pytest.param(name, marks=pytest.mark.slow) for name in ("kill", "interrupt"))]
)
def test_an_interrupted_pull_resumes_at_its_stage(hub, fresh, toy, ending):
    ends = [WEIGHTS.index(toy_tensors()[f"{LANGUAGE}layers.{n}.mlp.up_proj.weight"].tobytes()) for n in (1, 6)]
    answer = 503 if ending == "outage" else (429, {"Retry-After": "600"})
    hub.fault = lambda request: answer if ends[1] in (request.span or ()) else None
    if ending == "outage":
        with pytest.raises(InterruptedPullError, match="answered 503 for org/toy; pull again to resume"):
            fresh.pull("org/toy")
    else:
        line = command("pull", "org/toy", "--repo", fresh.root)
        with subprocess.Popen(line, env=hub.environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert "waiting 601 s" in process.stderr.readline()
                eventually(lambda: any(fresh.root.glob(".pull-*/layers_000.xml")))
                process.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
                process.wait(120)  # no thread sits out its wait
            finally:
                process.kill()
    assert not fresh.versions()

    hub.fault, hub.requests = lambda _: None, []
    assert weights_of(fresh.pull("org/toy")) == weights_of(toy)
    assert [any(end in request.span for request in hub.asked("storage")) for end in ends] == [False, True]
    assert [path.name for path in fresh.root.iterdir()] == ["org"]


def read_some(source, count=8):
    assert [bytes(source.read(SHARD, 100 * n + 2, 50)) for n in range(count)] == [
        WEIGHTS[100 * n + 2 :][:50] for n in range(count)
    ]


def test_an_address_that_expires_is_resolved_once_more_for_all_threads(hub):
    read_some(source := open_source("org/toy"))
    hub.clock.now += hub.lifetime + 1
    together = threading.Barrier(4)

    def gather(_):
        if not hub.refusals:
            together.wait(60)

    hub.fault = gather
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_some, [source] * 4))
    assert (len(hub.asked("resolve", SHARD)), hub.refusals, hub.clock.now) == (2, 4, hub.lifetime + 1)


def test_a_mirror_that_lists_nothing_and_redirects_only_a_get(hub, fresh):
    hub.lists_files = hub.redirects_head = False
    read_some(open_source("org/toy"), 30)
    assert (len(hub.asked("resolve", SHARD)), hub.refusals) == (3, 0)
    assert fresh.pull("org/toy", precision="fp16").number == 1


def test_a_rate_limit_is_waited_out_as_told(hub, caplog):
    hub.limit = 1
    read_some(open_source("org/toy"))
    assert (hub.clock.now, hub.refusals) == (301, 1)
    assert caplog.messages == [
        "The hub's rate limit, which is higher with HF_TOKEN set, has been reached; waiting 301 s."
    ]


@pytest.mark.parametrize("told", ["90", "Thu, 01 Jan 1970 00:01:30 GMT"])
def test_retry_after_is_obeyed(hub, told):
    hub.fault = lambda _: (429, {"Retry-After": told}) if hub.clock.now < 90 else None
    open_source("org/toy")
    assert (hub.clock.now, len(hub.asked("resolve"))) == (91, 2)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("resolve", 502), ("resolve", "drop"), ("api", 500), ("api", 429), ("storage", "cut"), ("storage", 403)],
)
def test_a_short_outage_is_survived_and_a_long_one_is_reported(hub, caplog, kind, fault):
    def use():
        read_some(source := open_source("org/toy"), 1)
        assert SHARD in source.files()

    hub.fault = lambda request: fault if request.kind == kind and hub.clock.now < 20 else None
    use()
    assert 20 <= hub.clock.now < 40 and "waiting" in caplog.text
    hub.fault = lambda request: fault if request.kind == kind else None
    hub.clock.sleep = lambda _: setattr(hub.clock, "now", hub.clock.now + 15)
    with pytest.raises(InterruptedPullError, match="pull again to resume"):
        use()


def test_a_download_of_whole_files_survives_an_outage(hub, tmp_path):
    source, tries = open_source("org/toy"), Counter()
    hub.fault = lambda request: tries.update([request.kind]) or (503 if tries["api"] < 3 else None)
    assert (source.fetch(["*.safetensors"], tmp_path / "files") / SHARD).read_bytes() == WEIGHTS


@pytest.mark.parametrize(("fault", "message"), [("shift", "the wrong part of"), ("whole", "doesn't serve ranges")])
def test_bytes_from_another_place_are_an_error(hub, fresh, fault, message):
    hub.fault = lambda request: fault if request.span and request.span.start > 100_000 else None
    with pytest.raises(ovserve.ModelError, match=message):
        fresh.pull("org/toy")
    assert not fresh.versions()


def test_a_revision_is_pinned_to_one_commit(hub, fresh, tmp_path):
    hub.commits[OTHER_COMMIT], hub.branches["refs/pr/1"] = copy_toy(tmp_path / "other"), OTHER_COMMIT
    edit_json(tmp_path / "other/generation_config.json", top_k=7)
    # The branch moves as soon as it has been asked for.
    hub.fault = lambda _: hub.branches.update({"refs/pr/1": COMMIT}) if len(hub.requests) == 2 else None
    version = fresh.pull("org/toy", precision="fp16", revision="refs/pr/1")
    assert (version.origin.revision, version.manifest.sampling["top_k"]) == (OTHER_COMMIT, 7)
    assert fresh.resolve(f"https://huggingface.co/org/toy/tree/{OTHER_COMMIT}") == version
    assert fresh.stored("https://huggingface.co/org/toy/tree/refs%2Fpr%2F1") is None
    for source, message in ((str(TOY), "has no revision 'v1'"), ("hf.co/org/toy/tree/v2", "give only one")):
        with pytest.raises(ovserve.ModelError, match=message):
            fresh.pull(source, revision="v1")


def test_offline_a_pull_uses_the_cached_snapshot(hub, fresh, toy, monkeypatch):
    snapshot = huggingface_hub.snapshot_download("org/toy", endpoint=hub.environment["HF_ENDPOINT"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    version = fresh.pull("org/toy")
    assert (str(version), version.origin.revision, weights_of(version)) == ("org/toy@1", COMMIT, weights_of(toy))
    assert fresh.up_to_date("org/toy", COMMIT) == version
    shutil.move(f"{snapshot}/chat_template.jinja", fresh.root)
    for name, revision in (("org/toy", None), ("org/toy", "v2"), ("org/other", None)):
        with pytest.raises(ovserve.ModelError, match=r"HF_HUB_OFFLINE is set, and .* no whole copy"):
            fresh.pull(name, revision=revision)
    assert not hub.requests


def test_a_plan_by_id_fetches_the_config_alone(hub, tmp_path):
    done = run_cli("plan", "org/toy", "--repo", tmp_path / "repo", "--profile", "arc-b580", env=hub.environment)
    assert "layers_004  full_attention + linear_attention  GPU" in done.stdout
    assert {request.file for request in hub.requests} == {"config.json"}
