"""Reads a checkpoint by the names that the decoder uses."""

from collections.abc import Iterator

import numpy as np

from ovserve.converters.layout import GATED_HALVES, gated_rows
from ovserve.converters.manifest import CONFIG
from ovserve.converters.readahead import read_ahead, slices
from ovserve.converters.shards import Shards
from ovserve.converters.source import Source
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.errors import ModelError

_ROOTS = ("model.language_model.", "model.", "")
_VISION_ROOTS, _VISION = ("model.visual.", "visual."), "vision."
_FC = "mtp.fc.weight"  # of the embedding and the hidden state, side by side

# A tensor, its shape, and some of its rows.
_Piece = tuple[str, tuple[int, ...], range]


class Checkpoint:
    def __init__(self, source: Source, architecture: Architecture) -> None:
        self._model = architecture
        self._shards = Shards(source, _fp8_block(source))
        self._root = next((root for root in _ROOTS if f"{root}embed_tokens.weight" in self._shards), "model.")
        self._vision_root = next((root for root in _VISION_ROOTS if f"{root}pos_embed.weight" in self._shards), None)

    @property
    def has_vision(self) -> bool:
        """A fine-tune may keep the tower's config and drop its weights."""
        return self._vision_root is not None

    @property
    def has_mtp(self) -> bool:
        return self._model.has_mtp and _FC in self._shards

    def check_matrix(self, name: str, rows: int, columns: int) -> None:
        for key, shape, _ in self._pieces(name, rows, columns):
            self._shards.check(key, shape)

    def matrix_slices(self, name: str, rows: int, columns: int) -> Iterator[np.ndarray]:
        """A matrix in float32, some rows at a time."""
        pieces = self._pieces(name, rows, columns)
        parts = ((key, shape, part) for key, shape, span in pieces for part in slices(span, columns))
        first = columns * (name == "mtp.fc_hidden")
        return read_ahead(lambda piece: self._shards.read(*piece)[:, first : first + columns], parts)

    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        block, _, leaf = name.rpartition(".")
        if name.startswith(_VISION):
            return self._shards.read(self._key(name), shape)
        attention, _, projection = block.rpartition(".")
        if leaf == "decay_rate":
            return -np.exp(self._shards.read(f"{self._root}{block}.A_log", shape))
        if leaf == "bias" and self._model.attention.gated and projection in GATED_HALVES:
            both = self._shards.read(f"{self._root}{attention}.q_proj.bias", (2 * shape[0],))
            return both[np.concatenate(gated_rows(self._model, projection))]
        if leaf.endswith("bias"):
            return self._shards.read(self._root + name, shape)
        values = self._shards.read(self._key(name), shape)
        # DeltaNet's own norm is the one that is never zero-centred.
        centred = self._model.zero_centred_norms and "norm" in leaf and not block.endswith("linear_attn")
        return values + 1 if centred else values

    def _pieces(self, name: str, rows: int, columns: int) -> list[_Piece]:
        block, _, leaf = name.rpartition(".")
        if name.startswith("mtp.fc_"):
            return [(_FC, (rows, 2 * columns), range(rows))]
        if self._model.attention.gated and leaf in GATED_HALVES:
            return [(self._key(f"{block}.q_proj"), (2 * rows, columns), span) for span in gated_rows(self._model, leaf)]
        if not (self._model.experts and block.endswith(".experts")):
            return [(self._key(name), (rows, columns), range(rows))]

        count, prefix = self._model.experts.count, self._root_of(block) + block
        each = rows // count
        if f"{prefix}.down_proj" not in self._shards:
            return [(f"{prefix}.{expert}.{leaf}.weight", (each, columns), range(each)) for expert in range(count)]
        if leaf == "down_proj":
            return [(f"{prefix}.down_proj", (count, each, columns), range(rows))]
        # Fused, each expert has its gate rows and then its up rows.
        starts = range(each * (leaf == "up_proj"), 2 * rows, 2 * each)
        return [(f"{prefix}.gate_up_proj", (count, 2 * each, columns), range(start, start + each)) for start in starts]

    def _root_of(self, name: str) -> str:
        return "" if name.startswith("mtp.") else self._root

    def _key(self, name: str) -> str:
        if name.startswith(_VISION):
            return f"{self._vision_root}{name.removeprefix(_VISION)}{'' if name.endswith('.bias') else '.weight'}"
        if name in ("head", "head_rows") and not self._model.tied:
            return "lm_head.weight"
        return f"{self._root_of(name)}{'embed_tokens' if name in ('embeddings', 'head') else name}.weight"


def _fp8_block(source: Source) -> tuple[int, int] | None:
    match source.read_json(CONFIG).get("quantization_config"):
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    raise ModelError("This checkpoint is already quantised; pull the BF16 or the official FP8 model instead.")
