"""Tokenizes an encoder's texts. It needs pairs and windows, which tokenizer IR doesn't offer."""

from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from ovserve.backends.encoder_context import encoder_context
from ovserve.common.config import EncoderConfig
from ovserve.common.manifest import CONFIG, TOKENIZER_JSON
from ovserve.converters.source import Source
from ovserve.errors import ModelError, RequestError

MAX_TEXTS = 8192


@dataclass(eq=False)
class Row:
    owner: int  # the text that it is, or is a window of
    tokens: list[int]
    types: list[int]
    result: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.tokens)


class EncoderText:
    def __init__(self, source: Source, settings: EncoderConfig) -> None:
        definition, self.config = source.read_text(TOKENIZER_JSON), source.read_json(CONFIG)
        try:
            self.tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # the library has no error type of its own
            raise ModelError(f"{TOKENIZER_JSON} of {source.name} is not a tokenizer's definition.") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = True  # a typed [SEP] is text
        self.pad_token: int = self.config.get("pad_token_id") or 0
        self.context_length = encoder_context(source, settings)

    def encode(self, texts: list[str], field: str) -> list[list[int]]:
        """Without the tokens that frame a text."""
        if not 1 <= len(texts) <= MAX_TEXTS:
            raise RequestError(f"`{field}` must have from 1 to {MAX_TEXTS} texts, not {len(texts)}.", field)
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def frame(self, *, pair: bool) -> "Frame":
        """How the tokenizer frames one text or two, seen from an example."""
        example = self.tokenizer.encode("a", "a" if pair else None)
        steps = zip(example.ids, example.type_ids, example.sequence_ids, strict=True)
        pieces = [(token, kind, None) if text is None else (0, kind, text) for token, kind, text in steps]
        return Frame([piece for n, piece in enumerate(pieces) if piece[2] is None or piece not in pieces[:n]])


@dataclass(frozen=True)
class Frame:
    pieces: list[tuple[int, int, int | None]]  # a token and its type, or the type and number of a text

    def __len__(self) -> int:
        return sum(text is None for *_, text in self.pieces)

    def around(self, owner: int, *texts: list[int]) -> Row:
        row = Row(owner, [], [])
        for token, kind, text in self.pieces:
            tokens = [token] if text is None else texts[text]
            row.tokens += tokens
            row.types += [kind] * len(tokens)
        return row
