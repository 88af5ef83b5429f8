"""The KV blocks of one sequence or cached prefix, in the layers that have one window."""

from dataclasses import dataclass, field

from ovserve.graphs.batch import blocks_for


@dataclass
class BlockTable:
    blocks: list[int] = field(default_factory=list)
    first: int = 0  # how many blocks before these have left a sliding window

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def cut(self, first: int, tokens: int) -> "BlockTable":
        """A copy that starts no earlier than block `first`, and ends with the block that this many tokens end in."""
        first = max(first, self.first)
        return BlockTable(self.blocks[first - self.first : blocks_for(tokens) - self.first], first)

    def drop_before(self, first: int) -> list[int]:
        """Gives the blocks that it no longer has."""
        dropped = self.blocks[: first - self.first]
        del self.blocks[: first - self.first]
        self.first = first
        return dropped
