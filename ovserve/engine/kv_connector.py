"""Remote prefill: decides when another engine does it, and moves the result between the two engines' caches."""

import hashlib

from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.execution.cache_tensors import CacheTensors
from ovserve.engine.handoff import Handoff
from ovserve.engine.sequence import Sequence, SequenceStatus
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import EngineError
from ovserve.graphs.batch import BLOCK_TOKENS, first_block


def is_remote(local_tokens: int, sequence: Sequence, cached: int) -> bool:
    """A prompt goes to another engine if it has an image to encode, or more than `local_tokens` to compute."""
    if sequence.scored is not None:
        return False
    return any(image.end > cached for image in sequence.images) or len(sequence.tokens) - 1 - cached > local_tokens


def resume(cache: CacheManager, sequence: Sequence) -> int:
    """Its remote prefill has come, up to its last token. Gives the slot that the state must be written to."""
    sequence.status = SequenceStatus.RUNNING
    return cache.skip_to(sequence, len(sequence.tokens) - 1)


class KVConnector:
    def __init__(self, stored: StoredModel, cache: CacheManager, tensors: CacheTensors) -> None:
        self._model, self._layers = stored.manifest.digest, len(stored.architecture.layers)
        self._cache, self._tensors = cache, tensors

    def send(self, sequence: Sequence, start: int) -> Handoff:
        """`start` is at the start of a block."""
        end, arrays = sequence.computed, {}
        for name, tensor in self._tensors.items():
            if tensor.window is None:
                arrays[name] = tensor.read([sequence.state_slot], 1)
            else:
                table = sequence.tables[tensor.window].cut(_first_sent(tensor.window, start, end), end)
                arrays[name] = tensor.read(table.blocks, end - table.first * BLOCK_TOKENS)
        return Handoff(self._model, *_identify(sequence, start), sequence.cached or 0, arrays)

    def receive(self, handoff: Handoff, sequence: Sequence) -> None:
        """The sequence must have the blocks before the hand-off's start."""
        if handoff.model != self._model:
            raise EngineError("A KV transfer was refused, as the worker that did the prefill has another model.")
        if (handoff.prompt, handoff.start, handoff.end, handoff.position) != _identify(sequence, handoff.start):
            raise EngineError("A KV transfer was refused, as it is for another prompt.")
        start, end, slot = sequence.computed, handoff.end, resume(self._cache, sequence)
        for (part, layer), tensor in self._tensors.items():
            # Only drafts need the MTP head's layer, which comes after the model's own.
            if layer == self._layers and (part, layer) not in handoff.arrays:
                continue
            if tensor.window is None:
                tensor.write([slot], handoff.arrays[part, layer])
            else:
                table = sequence.tables[tensor.window].cut(_first_sent(tensor.window, start, end), end)
                known = table.first - _first_sent(tensor.window, handoff.start, end)
                tensor.write(table.blocks, handoff.arrays[part, layer][known * BLOCK_TOKENS :])
        sequence.cached = handoff.cached if sequence.cached is None else sequence.cached


def _first_sent(window: int, start: int, end: int) -> int:
    """A sliding window is sent whole, as the receiver's own may lie anywhere."""
    return first_block(window, end) if window else start // BLOCK_TOKENS


def _identify(sequence: Sequence, start: int) -> tuple[bytes, int, int, int]:
    end = len(sequence.tokens) - 1
    position = int(sequence.positions(end, end + 1)[0, 0])
    return hashlib.sha256(sequence.keys(end).tobytes()).digest(), start, end, position
