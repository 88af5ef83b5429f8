import asyncio
import json
import threading

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from ovserve.common import json_text
from ovserve.common.allowance import borrowed, spend
from ovserve.common.json_text import Census, decode_json
from ovserve.errors import OverloadedError
from ovserve.hosting.request_budget import Executors, RequestBudget

MIB = 1 << 20


def budget_of(size, seconds=60):
    (budget := RequestBudget(seconds)).resize(size, size)
    return budget


def test_holders_that_all_need_more_never_deadlock():
    budget, peak = budget_of(100 * MIB), []
    budget.add_lasting(20 * MIB)

    async def grow():
        with budget.account() as account:
            for _ in range(30):
                await account.reserve(MIB)
                peak.append(budget.used)
                await asyncio.sleep(0)

    async def run():
        async with asyncio.timeout(30):  # less than any of them would wait
            return await asyncio.gather(*(grow() for _ in range(48)), return_exceptions=True)

    outcomes = asyncio.run(run())
    assert outcomes[0] is None and {type(outcome) for outcome in outcomes} == {type(None), OverloadedError}
    assert max(peak) <= 100 * MIB and budget.used == 20 * MIB


def test_a_full_budget_refuses_by_size():
    async def run():
        budget = budget_of(80 * MIB, seconds=0.01)
        with budget.separate_account() as hog:
            await hog.reserve(70 * MIB)
            with budget.separate_account() as other:
                await other.reserve(MIB)  # the largest request has to leave room for smaller ones
                with pytest.raises(OverloadedError):
                    await other.reserve(20 * MIB)
                with pytest.raises(web.HTTPRequestEntityTooLarge) as caught:
                    await other.reserve(70 * MIB)
                assert "needs at least 71 MiB of memory, and this server has 70 MiB" in caught.value.text
            budget.add(100 * MIB)
            with budget.separate_account() as short:
                await short.reserve(100_000)

    asyncio.run(run())


def test_work_is_run_again_when_there_is_room_and_counts_until_it_stops():
    budget, executors, threads, begun, stop = (
        budget_of(100 * MIB),
        Executors("test"),
        [],
        threading.Event(),
        threading.Event(),
    )

    def work():
        threads.append(threading.current_thread().name)
        spend(MIB)
        with borrowed(50 * MIB):
            begun.set()
            stop.wait(30)

    async def request():
        with budget.separate_account() as account:
            await account.run(work, executors)

    async def run():
        budget.add(60 * MIB)
        task = asyncio.create_task(request())
        while not budget.waiting:
            await asyncio.sleep(0.001)
        budget.add(-60 * MIB)
        assert await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        assert budget.used == 51 * MIB
        stop.set()
        while budget.used:
            await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(run(), 60))
    assert ["heavy" in name for name in threads] == [False, True]


TEXTS = st.text('\\"[{,:aé')
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def nodes(value):
    children = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value, *(node for child in children for node in nodes(child))]


@given(VALUES, st.integers(1, 9))
@settings(max_examples=100, deadline=None, derandomize=True)
def test_json_is_counted_wherever_its_pieces_are_cut(value, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_PIECE_BYTES", piece)
        census = Census.of(json.dumps(value).encode())
    kinds = [type(node) for node in nodes(value)]
    assert (census.arrays, census.objects, census.strings) == tuple(map(kinds.count, (list, dict, str)))
    assert census.values >= len(kinds) - 1


def test_half_an_emoji_is_replaced():
    sent = rb'["a\ud83d", "\ud83d\ude00\ude00", "\\ud83d", "\\\ud83d\ud83d\ude00"]'
    assert decode_json(sent) == ["a\ufffd", "😀\ufffd", "\\ud83d", "\\\ufffd😀"]
