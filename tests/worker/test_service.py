"""A worker whose server has stopped reading."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovserve.common.events import Choice, Prompt, Sampled
from ovserve.common.request import SamplingParams
from ovserve.worker import messages, service
from ovserve.worker.messages import Failed, Started, Submit, Token

STEPS = 3000  # their tokens are several times what a pipe holds


class Engine:
    def __init__(self):
        self.replies = {}

    def submit(self, prompt, options, index, deliver):
        self.replies[index] = deliver
        return lambda: self.replies.pop(index)

    def run(self):
        for token in range(STEPS):
            for deliver in list(self.replies.values()):
                deliver(Sampled(Choice(token), None))


def stalled():
    """Runs two replies while nothing is read. Gives the engine, and the messages that the server then finds."""
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as outgoing, ThreadPoolExecutor() as pool, os.fdopen(reading, "rb") as pipe:
        worker = service.Service(io.BytesIO(), outgoing)
        worker._token_engine = engine = Engine()
        for number in range(2):
            worker._handle(Submit(number, Prompt([1]), SamplingParams(), number), 0)
        pool.submit(engine.run).result(timeout=30)
        pool.submit(worker._send, last := Started(0))
        return engine, list(iter(lambda: messages.decode(pipe.read(int.from_bytes(pipe.read(8)))), last))


@pytest.mark.parametrize("as_on_windows", [False, True])
def test_steps_go_on_and_no_token_is_lost(monkeypatch, as_on_windows):
    monkeypatch.setattr("ovserve.system.posix.WINDOWS", as_on_windows)
    engine, read = stalled()
    assert read == [Token(number, Sampled(Choice(token), None)) for token in range(STEPS) for number in range(2)]
    assert len(engine.replies) == 2


def test_replies_are_ended_before_their_tokens_fill_the_memory(monkeypatch):
    monkeypatch.setattr(service, "_MAX_BACKLOG", 100)
    engine, read = stalled()
    assert not engine.replies and 100 < len(read) < STEPS
    for number in range(2):
        *tokens, last = (message for message in read if message.id == number)
        assert [token.sampled.choice.token for token in tokens] == list(range(len(tokens)))
        assert last == Failed(number, "The server fell too far behind the model.")
