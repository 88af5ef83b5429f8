"""The Python API works in a thread that outlives the main one, and our thread pool lets the process end."""

import threading
import weakref

import pytest

from ovserve.system.threads import ThreadPool
from tests.support.forks import after_main_thread, lines_of
from tests.support.images import image_part


def test_a_model_outlives_the_main_thread(qwen_toys):
    program = f"""
llm = ovserve.LLM("dense", sys.argv[1], "CPU", threads=2)
direct = dict(temperature=0, chat_template_kwargs=dict(enable_thinking=False))
parts = [{image_part(colors=["blue"])!r}, dict(type="text", text="What color is this image?")]
seven = dict(type="json_schema", json_schema=dict(name="seven", schema=dict(const=7)))

def work():
    print(llm.chat("What is 2 + 2?", **direct).text)
    print("blue" in llm.chat([dict(role="user", content=parts)], **direct).text.lower())
    print(llm.chat("What is 2 + 2?", response_format=seven, **direct).text)
    other = ovserve.AsyncLLM("dense", sys.argv[1], "CPU")
    print(asyncio.run(other.chat("What is 2 + 3?", **direct)).text)
    asyncio.run(other.close())
    global unfinished
    next(unfinished := llm.stream_completion([5], ignore_eos=True))
"""
    assert lines_of(after_main_thread(program), qwen_toys.root) == ["The sum is 4.", "True", "7", "The sum is 5."]


def test_the_exit_waits_for_a_running_task_and_not_for_queued_ones():
    program = """
import threading
from ovserve.system.threads import ThreadPool
pool, begun = ThreadPool(1, "test"), threading.Event()
pool.submit(lambda: (begun.set(), pool._cancelling.wait(), print("finished")))
pool.submit(print, "queued")
begun.wait()
"""
    assert lines_of(program) == ["finished"]


def test_a_pool_keeps_no_result_and_its_threads_end_when_it_is_dropped():
    pool, together = ThreadPool(3, "test"), threading.Barrier(3, timeout=30)
    futures = [pool.submit(lambda: (together.wait(), threading.current_thread())[1]) for _ in range(3)]
    threads, freed = {future.result() for future in futures}, threading.Event()
    weakref.finalize(pool.submit(threading.Event).result(), freed.set)
    assert len(threads) == 3 and freed.wait(30)
    assert isinstance(pool.submit(int, "x").exception(), ValueError)
    del pool
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_a_pool_that_is_shut_down_cancels_what_waits_and_takes_no_more():
    pool, gate = ThreadPool(1, "test"), threading.Event()
    _, waiting = pool.submit(gate.wait, 30), pool.submit(int)
    pool.shutdown(wait=False, cancel_futures=True)
    gate.set()
    pool.shutdown()
    assert waiting.cancelled()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)
