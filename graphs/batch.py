"""What one step gives a model. Every form takes the same description of the caches."""

from dataclasses import dataclass

import numpy as np

BLOCK_TOKENS = 32
# A GPU's attention works through a context in partitions of this many tokens.
PARTITION_TOKENS = 256
# This slot of recurrent state is never written. A new sequence reads it, so no slot needs clearing.
ZERO_SLOT = 0
# The arrays of a batch that a recurrent op takes, in the order that our kernels do.
STATE_INDICES = ("begins", "past", "slots", "slot_begins", "intervals")


@dataclass(frozen=True)
class BlockTables:
    """Each sequence's KV blocks in the layers that have one window.

    A table starts at the first block that the step needs, and `past` counts from there. Keys are cached with their
    RoPE applied, so attention never learns that earlier blocks are gone.
    """

    blocks: np.ndarray  # of each sequence, in order
    begins: np.ndarray  # [sequences + 1], into blocks
    past: np.ndarray  # [sequences], tokens already in those blocks


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end. All arrays are int32.

    Each sequence lists the slots of recurrent state that it uses: the slot to read, then the slots to write.
    With an interval of 0, the final state goes to the only slot to write, which may be the slot read.
    With an interval of n, the state goes to the next slot whenever the sequence's length reaches a
    multiple of n, and after its last new token. So state can be saved at any token, or forked.
    """

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [3, tokens]: time, row and column, which differ only in an image
    begins: np.ndarray  # [sequences + 1], into tokens
    past: np.ndarray  # [sequences], tokens already computed
    tables: dict[int, BlockTables]  # by window
    slots: np.ndarray
    slot_begins: np.ndarray  # [sequences + 1], into slots
    intervals: np.ndarray  # [sequences]
    picked: np.ndarray  # the tokens to give logits for


@dataclass(frozen=True)
class PoolSize:
    """How many KV blocks or state slots there are."""

    count: int
    each: int = 0  # bytes, over all the layers that use the pool


@dataclass(frozen=True)
class Capacity:
    """The most that a loaded model must hold."""

    step_tokens: int
    sequences: int
    blocks: dict[int, PoolSize]  # the attention layers that have one window share a pool
    slots: PoolSize
    budget: int = 0  # the bytes that the pools may use together, which can be less than all of them
    # A GPU's attention takes scratch for each token of a step, in each partition of the step's longest context.
    partitions: int = 0  # the most that there is room for; 0 for no limit
    prefill_partitioned: bool = False  # otherwise only decoding takes that scratch

    @property
    def recurrent(self) -> bool:
        return self.slots.each > 0

    def holds(self, tokens: int) -> bool:
        """Whether one sequence of this length fits."""
        held = [(blocks_held(window, tokens, self.step_tokens), pool) for window, pool in self.blocks.items()]
        size = self.slots.each + sum(count * pool.each for count, pool in held)
        return size <= self.budget and all(count <= pool.count for count, pool in held)

    def attended(self, tokens: int) -> int:
        """The longest context that any layer's attention is given, for a sequence of this length."""
        blocks = max((blocks_held(window, tokens, self.step_tokens) for window in self.blocks), default=0)
        return min(tokens, blocks * BLOCK_TOKENS)

    def tokens_beside(self, tokens: int) -> int:
        """How many tokens of a step may take attention's scratch, if one sequence is this long."""
        each = -(-self.attended(tokens) // PARTITION_TOKENS) if self.partitions else 0
        return max(1, min(self.partitions // each, self.step_tokens)) if each else self.step_tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def first_block(window: int, position: int) -> int:
    """The first that a query at this position sees into."""
    return max(0, position + 1 - window) // BLOCK_TOKENS if window else 0


def blocks_held(window: int, tokens: int, step_tokens: int) -> int:
    """The most that a sequence of this length has at once. A window may start at any token of a block."""
    return blocks_for(min(tokens, BLOCK_TOKENS - 1 + window - 1 + step_tokens) if window else tokens)
