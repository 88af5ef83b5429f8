"""What one step gives a model. Every form takes the same description of the caches."""

from dataclasses import dataclass

import numpy as np

BLOCK_TOKENS = 32
# A GPU's attention works through a context in partitions of this many tokens.
PARTITION_TOKENS = 256
# This row of recurrent state is never written. A new sequence reads it, so no row needs clearing.
ZERO_ROW = 0


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end. All arrays are int32.

    Each sequence lists the rows of recurrent state that it uses: the row to read, then the rows to write.
    With an interval of 0, the final state goes to the only row to write, which may be the row read.
    With an interval of n, the state goes to the next row whenever the sequence's length reaches a
    multiple of n, and after its last new token. So state can be saved at any token, or forked.
    """

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [3, tokens]: time, row and column, which differ only in an image
    begins: np.ndarray  # [sequences + 1], into tokens
    past: np.ndarray  # [sequences], tokens already in the caches
    blocks: np.ndarray  # the KV blocks of each sequence, in order
    block_begins: np.ndarray  # [sequences + 1], into blocks
    rows: np.ndarray
    row_begins: np.ndarray  # [sequences + 1], into rows
    intervals: np.ndarray  # [sequences]
    picked: np.ndarray  # the tokens to score the vocabulary for


@dataclass(frozen=True)
class Capacity:
    """The most that a loaded model must hold."""

    step_tokens: int
    sequences: int
    blocks: int
    rows: int
    # Blocks and rows in use may take `budget` bytes together, which can be less than all of both.
    block_bytes: int = 0
    row_bytes: int = 0  # none if the model has no recurrent state
    budget: int = 0
    # A GPU's attention takes scratch for each token of a step, in each partition of the step's longest context.
    partitions: int = 0  # the most that there is room for; 0 for no limit
    prefill_partitioned: bool = False  # otherwise only decoding takes that scratch

    def tokens_beside(self, context: int) -> int:
        """How many tokens of a step may take attention's scratch, if one sequence has a context this long."""
        most = self.partitions // -(-context // PARTITION_TOKENS) if self.partitions and context else self.step_tokens
        return max(1, min(most, self.step_tokens))
