"""What passes between engines when one does another's prefill."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from ovserve.common.events import Image, Prompt
from ovserve.engine.execution.cache_tensors import Part


@dataclass(frozen=True)
class Handoff:
    """The state before a prompt's last token. The receiver computes that one, and samples from it.

    The arrays are in the common layout, and in the sender's precision.
    """

    model: str  # the digest of its files
    prompt: bytes  # that of the tokens and images which the state covers
    start: int  # the receiver has full attention's keys and values before this
    end: int
    position: int  # of the last token, which an image moves on by less than its length
    cached: int  # tokens that the sender's prefix cache spared
    arrays: dict[tuple[Part, int], np.ndarray] = field(repr=False)  # by layer


@dataclass(frozen=True)
class RemoteWorkers:
    """Other workers, which do part of an engine's work for it. Cancelling a future stops them."""

    encode: Callable[[Image], Future[np.ndarray]] | None = None
    prefill: Callable[[Prompt, str, int], Future[Handoff]] | None = None  # with the salt and the start
    local_tokens: int = 0  # an engine that has `prefill` still computes this many itself
