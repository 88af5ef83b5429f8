"""Engines in the test's own process."""

from concurrent.futures import Future

from ovserve.chat.replies import collect

OPTIONS = {"max_tokens": 3, "logprobs": 20, "temperature": 0, "ignore_eos": True}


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
