"""What one engine gives another of a prompt that it has read."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from ovserve.common.events import Image, Prompt
from ovserve.engine.sequence import Sequence
from ovserve.engine.space import blocks_for
from ovserve.engine.stored_model import StoredModel
from ovserve.engine.tables import TOKEN_PARTS, Part, Tables
from ovserve.errors import EngineError
from ovserve.graphs.batch import BLOCK_TOKENS


@dataclass(frozen=True)
class Handoff:
    """The state before a prompt's last token. The receiver computes that one, and samples from it.

    The arrays are in the common layout, and in the sender's precision.
    """

    model: str  # the digest of its files
    prompt: bytes  # that of the tokens and images which the state covers
    start: int  # the receiver has the keys and values before this
    end: int
    position: int  # of the last token, which an image moves on by less than its length
    cached: int  # tokens that the sender's prefix cache spared
    arrays: dict[tuple[Part, int], np.ndarray] = field(repr=False)  # by layer


@dataclass(frozen=True)
class RemoteWorkers:
    """Other workers, which do part of an engine's work for it. Cancelling a future stops them."""

    encode: Callable[[Image], Future[np.ndarray]] | None = None
    prefill: Callable[[Prompt, str, int], Future[Handoff]] | None = None  # with the salt and the start
    local_tokens: int = 0  # an engine that has `prefill` still reads this many itself


class Exchange:
    """Takes hand-offs out of one engine's caches, and puts them in."""

    def __init__(self, stored: StoredModel, tables: Tables) -> None:
        self._model, self._layers, self._tables = stored.manifest.digest, len(stored.architecture.layers), tables

    def read(self, sequence: Sequence, start: int) -> Handoff:
        """`start` is at the start of a block."""
        end, row = sequence.computed, sequence.saved_row or sequence.row
        blocks = sequence.blocks[start // BLOCK_TOKENS : blocks_for(end)]
        arrays = {
            name: table.read(blocks, end - start) if name[0] in TOKEN_PARTS else table.read([row], 1)
            for name, table in self._tables.items()
        }
        return Handoff(self._model, *_identify(sequence, start), sequence.cached or 0, arrays)

    def check(self, handoff: Handoff, sequence: Sequence) -> None:
        if handoff.model != self._model:
            raise EngineError("A hand-off was refused, as the worker that read the prompt has another model.")
        if (handoff.prompt, handoff.start, handoff.end, handoff.position) != _identify(sequence, handoff.start):
            raise EngineError("A hand-off was refused, as it is for another prompt.")

    def write(self, handoff: Handoff, sequence: Sequence, start: int, row: int) -> None:
        """From `start`, which is at the start of a block, and not before the hand-off's own."""
        blocks = sequence.blocks[start // BLOCK_TOKENS : blocks_for(handoff.end)]
        for (part, layer), table in self._tables.items():
            # Only drafts need the MTP head's layer, which comes after the model's own.
            if layer == self._layers and (part, layer) not in handoff.arrays:
                continue
            if part in TOKEN_PARTS:
                table.write(blocks, handoff.arrays[part, layer][start - handoff.start :])
            else:
                table.write([row], handoff.arrays[part, layer])


def _identify(sequence: Sequence, start: int) -> tuple[bytes, int, int, int]:
    end = len(sequence.tokens) - 1
    position = int(sequence.positions(end, end + 1)[0, 0])
    return hashlib.sha256(sequence.keys(end).tobytes()).digest(), start, end, position
