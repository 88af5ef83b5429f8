"""Engines in the test's own process."""

from concurrent.futures import Future
from contextlib import closing, contextmanager

import pytest

from ovserve.backends.native import NativeBackend
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import collect
from ovserve.common.config import EngineConfig

OPTIONS = {"max_tokens": 3, "logprobs": 20, "temperature": 0, "ignore_eos": True}


@contextmanager
def loaded(version, form="cpu", helpers=None, **settings):
    settings = EngineConfig(**{"context_length": 512, "exact": True} | settings)
    with pytest.MonkeyPatch.context() as patch:
        if form == "paged":
            patch.setattr("ovserve.placement.devices.cpu.best_isa", lambda: None)
        engine = NativeBackend(version.folder, settings).start(2 << 30, helpers)
    with closing(LoadedModel(version.folder, engine, settings)) as model:
        yield model


class Link:
    def __init__(self, sender):
        self.sender, self.handoffs = sender, []

    def __call__(self, prompt, salt, start):
        def deliver(handoff):
            self.handoffs.append(handoff)
            if future.set_running_or_notify_cancel():
                future.set_result(handoff)

        future = Future()
        self.sender.engine.prefill(prompt, salt, start, deliver)
        return future


def complete(model, tokens, **options):
    return collect(model.complete([tokens], OPTIONS | options).stream())


def computed(model):
    """Less the one token that warmed it up."""
    return model.engine.status().computed - 1
