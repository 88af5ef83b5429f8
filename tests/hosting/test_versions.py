import asyncio
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ovserve.catalog.entries import CatalogEntry
from ovserve.hosting.host import ModelHost
from ovserve.hosting.limits import Limits
from ovserve.protocols.access import Access
from ovserve.protocols.server import serving
from ovserve.worker.client import ProcessWorker
from tests.support.classic import factor, write_scaler
from tests.support.damage import overwrite, publish, zero_half
from tests.support.models import unpack, user
from tests.support.server import eventually, served

DIRECT = {"temperature": 0, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


def count(server, model="m"):
    """The version that answered, which must be the same for a whole stream."""
    chunks = list(
        server.chat.completions.create(model=model, messages=user("Count from 8 to 11"), stream=True, **DIRECT)
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "8, 9, 10, 11"
    (version,) = {chunk.system_fingerprint for chunk in chunks}
    return int(version.partition("@")[2])


def under_load(server, clients, act):
    """The versions that each client saw, while `act` ran."""
    done = threading.Event()

    def client():
        seen = [count(server)]
        while not done.is_set():
            seen.append(count(server))
        return seen

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            act()
        finally:
            done.set()
    return [future.result() for future in running]


@pytest.mark.slow
def test_ten_swaps_under_sixteen_busy_clients_fail_no_request(tmp_path, toy):
    publish(toy, tmp_path / "m/1")
    with served("m", "--repo", tmp_path, "--poll-interval", 0.1, "--threads", 1) as server:

        def swap():
            for number in range(2, 12):
                publish(toy, tmp_path / f"m/{number}")
                eventually(lambda number=number: count(server) == number)
                assert server.fetch("/health")[0] == 200

        seen = under_load(server, 16, swap)
        assert all(versions == sorted(versions) for versions in seen)
        assert {version for versions in seen for version in versions} >= set(range(1, 11))
        eventually(lambda: len(server.workers()) == 1)
        assert count(server, "m@3") == 3


def test_when_two_copies_dont_fit_requests_are_held(tmp_path, toy):
    publish(toy, tmp_path / "m/1")
    with served("m", "--repo", tmp_path, "--memory-limit", "570MiB", "--context-length", 512) as server:

        def swap():
            publish(toy, tmp_path / "m/2")
            eventually(lambda: count(server) == 2)

        under_load(server, 4, swap)
        assert "Two copies don't fit, so requests wait while m@1 drains" in server.log


def test_a_running_request_finishes_on_its_version_and_a_bad_one_displaces_nothing(tmp_path, toy):
    publish(toy, tmp_path / "m/1")
    with served("m", "--repo", tmp_path, "--poll-interval", 0.1) as server:
        shutil.copytree(toy.folder, corrupt := tmp_path / "m/2.tmp")
        weights = zero_half(corrupt / "head.bin")
        corrupt.rename(tmp_path / "m/2")
        shutil.copytree(toy.folder, tmp_path / "m/3", ignore=shutil.ignore_patterns("head.*"))
        eventually(lambda: "head.bin is corrupt" in server.log and "head.bin is missing" in server.log)
        assert count(server) == 1
        with pytest.raises(openai.InternalServerError, match="the log says why"):
            count(server, "m@2")
        assert server.log.count("is corrupt") == 1
        assert server.states() == {"m@1": "READY", "m@2": "UNAVAILABLE", "m@3": "UNAVAILABLE"}

        endless = server.endless("m")
        overwrite(tmp_path / "m/2/head.bin", weights)
        for chunk in endless:
            assert chunk.system_fingerprint == "m@1"
            if "'m' is now version 2" in server.log:
                break
        assert count(server) == 2
        assert [next(endless).system_fingerprint for _ in range(50)] == ["m@1"] * 50
        assert len(server.workers()) == 2
        endless.close()
        eventually(lambda: len(server.workers()) == 1)


def test_a_version_whose_worker_dies_while_loading_is_tried_again(tmp_path, monkeypatch):
    for number in (1, 2):
        write_scaler(tmp_path / f"m/{number}", number)
    commands = [[sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]]

    async def start(hang_seconds):
        with monkeypatch.context() as patch:
            if commands:
                patch.setattr("ovserve.worker.client._COMMAND", commands.pop())
            return await ProcessWorker.start(hang_seconds)

    async def run():
        host = ModelHost(lambda: [CatalogEntry("m", tmp_path / "m")], Limits(), start_worker=start)
        async with serving(host, Access(), None, None), asyncio.timeout(120):
            async with host.use("m") as lease:
                assert lease.version.number == 1
            while host.models["m"].default.number != 2:
                await asyncio.sleep(0.05)

    asyncio.run(run())


@pytest.mark.slow
def test_an_export_whose_copy_stops_before_its_template_displaces_nothing(tmp_path, toy):
    publish(toy, tmp_path / "m/1")
    with served("m", "--repo", tmp_path, "--poll-interval", 0.1) as server:
        (unpack("dense-awq", tmp_path / "m/2.tmp") / "chat_template.jinja").unlink()
        (tmp_path / "m/2.tmp").rename(tmp_path / "m/2")
        eventually(lambda: "can't do chat as m@1 does" in server.log)
        assert count(server) == 1
        shutil.copy(toy.folder / "chat_template.jinja", tmp_path / "m/2")
        eventually(lambda: count(server) == 2)


@pytest.mark.parametrize(
    ("policy", "answers", "later"),
    [
        ("latest", [3, 404, 404, 3], 4),
        ("latest:2", [3, 404, 2, 3], 4),
        ("all", [3, 1, 2, 3], 4),
        ("specific:1,2", [2, 1, 2, 404], 2),
    ],
)
def test_policies(tmp_path, policy, answers, later):
    for number in (1, 2, 3):
        write_scaler(tmp_path / f"m/{number}", number)
    with served(tmp_path / "m", "--version-policy", policy, "--poll-interval", 0.1) as server:
        assert list(server.states().values()) == ["READY"] * len(set(answers) - {404})
        assert [factor(server, name) for name in ("m", *(f"m/versions/{n}" for n in (1, 2, 3)))] == answers
        write_scaler(tmp_path / "m/4", 4)
        assert server.fetch("/v1/config/reload", {})[0] in (200, 201)
        assert factor(server, "m") == later
        assert factor(server, "m/versions/3") == (3 if policy in ("all", "latest:2") else 404)


def test_a_repository_follows_its_folders(tmp_path):
    write_scaler(tmp_path / "org/a/1", 1)
    for stray in ("org/a/2.tmp", "org/a/model_cache", "org/a/007", ".git/1"):
        write_scaler(tmp_path / stray, 9)
    (tmp_path / "empty/1").mkdir(parents=True)
    with served("--repo", tmp_path, "--poll-interval", 0.1) as server:
        assert server.states() == {"org/a@1": "UNAVAILABLE"}
        assert factor(server, "org%2Fa") == factor(server, "org/a") == 1

        write_scaler(tmp_path / "org/a/1", 5)  # the same number, as after `rm` and `pull`
        eventually(lambda: factor(server, "org/a") == 5)
        write_scaler(tmp_path / "org/a/2", 2)
        eventually(lambda: factor(server, "org/a") == 2)
        shutil.rmtree(tmp_path / "org/a/2")
        eventually(lambda: factor(server, "org/a") == 5)

        write_scaler(tmp_path / "flat", 7)
        assert factor(server, "flat") == 7
        shutil.rmtree(tmp_path / "org")
        eventually(lambda: factor(server, "org/a") == 404 and len(server.workers()) == 1)
        assert server.log.count("empty/1 holds no model") == 1
        assert [factor(server, name) for name in ("..%2Fflat", "%2Fetc", "flat/versions/01")] == [404] * 3
