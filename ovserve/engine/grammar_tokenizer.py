"""The vocabulary as grammars see it."""

import re
from pathlib import Path
from types import SimpleNamespace

from llguidance import LLTokenizer, TokenizerWrapper

from ovserve.common.manifest import TOKENIZER_JSON, Vocabulary
from ovserve.errors import RequestError

UNSUPPORTED = "This model's tokenizer doesn't allow a format, a required call or a strict tool to be enforced."
_SPECIAL = b"\xff"  # llguidance's mark for a token that has no text


class _Speller(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """How the model would write a text that a grammar forces."""
        tokens: list[int] = []
        for piece in self.tags.split(text):
            own = [self.ids[piece]] if piece in self.ids else self.plain.tokenize_bytes(piece)
            # A tokenizer may normalise the text, or find a control token in it.
            is_exact = b"".join(self.tokens[token] for token in own) == piece
            tokens += own if is_exact else self.plain.greedy_tokenize(piece.decode())
        return tokens


class _Tokens:
    """Makes each token's bytes when they are asked for, as a list of them all would take 10 MB."""

    def __init__(self, plain: LLTokenizer, added: dict[int, bytes]) -> None:
        self._plain, self._added = plain, added

    def __len__(self) -> int:
        return self._plain.vocab_size

    def __getitem__(self, token: int) -> bytes:
        if token >= len(self):
            raise IndexError(token)
        text, unused = self._plain.decode_bytes([token]), b"<[%d]>" % token
        has_text = text != unused and not self._plain.is_special_token(token)
        return self._added.get(token) or (text if has_text else _SPECIAL + unused)


def grammar_tokenizer(folder: Path, vocabulary: Vocabulary, markers: tuple[str, ...]) -> LLTokenizer:
    """llguidance takes any added token in angle brackets for a control token, but those that a reply shows are text."""
    definition = (folder / TOKENIZER_JSON).read_text(encoding="utf-8").lstrip()
    ends = vocabulary.end_tokens or None
    try:
        plain = LLTokenizer(definition, vocabulary.size, ends, slices=[])
    except ValueError as error:
        raise RequestError(UNSUPPORTED, "response_format") from error
    shown = {
        token.text.encode(): token.id
        for token in vocabulary.added
        if (not token.special or token.text in markers) and token.id not in plain.eos_tokens
    }
    added = {token.id: _SPECIAL + token.text.encode() for token in vocabulary.added}
    added |= {token: text for text, token in shown.items()}
    tags = re.compile(b"(%s)" % (b"|".join(map(re.escape, sorted(shown, key=len, reverse=True))) or b"(?!)"))
    speller = _Speller(eos_token_id=plain.eos_token, bos_token_id=None, tokens=_Tokens(plain, added))
    vars(speller).update(plain=plain, ids=shown, tags=tags)
    return LLTokenizer(TokenizerWrapper(speller), eos_token=ends)
