"""Runs the tokenizer and detokenizer IR. Their string ops exist only on the CPU, whatever runs the model."""

import re
import threading
import unicodedata
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

import numpy as np

from ovserve.common.allowance import borrowed, spend
from ovserve.common.manifest import DETOKENIZER, LITERAL_MARK, TOKENIZER, Vocabulary
from ovserve.errors import RequestError
from ovserve.graphs.runtime import ov, text_core

_PROPERTIES = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
# At the peak of tokenizing, for each byte of the text; and afterwards, for each token in a list.
_WORKING_BYTES, _TOKEN_BYTES = 64, 48
# A text past the first figure leaves large buffers behind, and one past the second would keep others waiting.
_LONG_BYTES, _HUGE_BYTES = 128 << 10, 1 << 20
_COMPILED_TIMES = 20  # the size of its file
# The IR remembers thousands of words with their tokens, however long they are. It is compiled anew to forget them.
_LONG_WORD, _MOST_IN_LONG_WORDS = 256, 4 << 20
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_LONG_WORD},}}|(?<!\s)\s{{{_LONG_WORD},}}")


@cache
def _piled_marks() -> re.Pattern[str]:
    """Putting a run of combining marks in order takes quadratic time, with the GIL held."""
    marks = (chr(code) for code in range(0x300, 0x1F000))
    piling = "".join(mark for mark in marks if unicodedata.combining(unicodedata.normalize("NFD", mark)[0]))
    return re.compile(f"[{piling}]{{{_LONG_WORD}}}")


def _alternation(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the texts, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def _marked(match: re.Match[str]) -> str:
    return match[0][0] + LITERAL_MARK + match[0][1:]


class Literals:
    """Marks these tokens' spellings, so that the tokenizer reads them as plain text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = _alternation([LITERAL_MARK, *tokens])
        # A template may write the rest of a tag around a text, as it writes `>` after a tool's name.
        tags = [token for token in tokens if len(token) > 2 and not (token[0].isalnum() or token[-1].isalnum())]
        self._starts = {tag[:end] for tag in tags for end in range(1, len(tag))}
        self._ends = {tag[start:] for tag in tags for start in range(1, len(tag))}
        self._lengths = range(1, max(map(len, tags), default=0))
        self._insides = {tag[start:-end] for tag in tags for start in (1, 2) for end in (1, 2)} - {""}

    def protect(self, text: str, *, free: bool = False) -> str:
        """A bare word is marked only in text that is `free`, as a template compares roles and types with words."""
        text = self._pattern.sub(_marked, text)
        core = text.strip()
        before, after = core in self._insides and (free or not core.isidentifier()), False
        if not core.isidentifier():
            before |= any(core[:length] in self._ends for length in self._lengths)
            after = any(core[-length:] in self._starts for length in self._lengths)
        if not (before or after):
            return text
        left, _, right = text.partition(core)
        return left + LITERAL_MARK * before + core + LITERAL_MARK * after + right


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.added = {token.text: token.id for token in vocabulary.added}
        self._added_pattern = _alternation(self.added)
        self._spellings = {token.id: token.text for token in vocabulary.added}
        # A mapped file would stay open until this is collected, which may be long after its version has gone.
        self._model = text_core().read_model(folder / TOKENIZER, config={"ENABLE_MMAP": False})
        self._compiled_bytes = (folder / TOKENIZER).with_suffix(".bin").stat().st_size * _COMPILED_TIMES
        self._request, self._in_long_words = self._compile(), 0
        self._lock = threading.Lock()
        self._bytes, self._ends = self._spell_vocabulary(folder / DETOKENIZER)

    def encode(self, text: str) -> list[int]:
        """Control tokens are recognised, unless `Literals` has marked them."""
        if not text:
            return []
        size = len(text) * (1 if text.isascii() else 3)
        with borrowed(size * _WORKING_BYTES + self._compiled_bytes * (size > _HUGE_BYTES)):
            tokens = self._encode(text)
        spend(len(tokens) * _TOKEN_BYTES)
        return tokens

    def _encode(self, text: str) -> list[int]:
        if self.vocabulary.composes and not text.isascii():
            text = _piled_marks().sub(rf"\g<0>{LITERAL_MARK}", text) if len(text) > 16 * _LONG_WORD else text
            text = text if unicodedata.is_normalized("NFC", text) else self._compose(text)
        try:
            # numpy would drop NULs from the end of the text. The mark shields them, and is then deleted.
            data = np.array([(text + LITERAL_MARK if text.endswith("\0") else text).encode()])
        except UnicodeEncodeError as error:
            raise RequestError("The text holds a lone surrogate, which is not valid Unicode.") from error
        ids = self._compile().infer([data])["input_ids"][0] if data.nbytes > _HUGE_BYTES else self._infer(data, text)
        tokens: list[int] = []
        for start in range(0, len(ids), _HUGE_BYTES):  # each holds the GIL
            tokens += ids[start : start + _HUGE_BYTES].tolist()
        return tokens

    def _infer(self, data: np.ndarray, text: str) -> np.ndarray:
        long_words = sum(map(len, _LONG_RUN.findall(text))) * data.nbytes // len(text) if len(text) >= _LONG_WORD else 0
        with self._lock:
            ids: np.ndarray = self._request.infer([data])["input_ids"][0]
            if data.nbytes > _LONG_BYTES:
                compiled = self._request.get_compiled_model()
                compiled.release_memory()
                self._request = compiled.create_infer_request()
            self._in_long_words += long_words
            if renews := self._in_long_words > _MOST_IN_LONG_WORDS:
                self._in_long_words = 0
        if renews:
            fresh = self._compile()
            with self._lock:
                self._request = fresh
        return ids

    def _compile(self) -> ov.InferRequest:
        return text_core().compile_model(self._model, "CPU", _PROPERTIES).create_infer_request()

    def decode(self, tokens: list[int]) -> str:
        """With special tokens written out."""
        self.check(tokens, "tokens")
        return b"".join(map(self.spelling, tokens)).decode(errors="replace")

    def check(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary.size:
            raise RequestError(f"Token ids in `{field}` must be from 0 to {self.vocabulary.size - 1}.", field)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply: perhaps part of a character, and nothing for a special token."""
        if token >= self.vocabulary.size:  # openvino-genai may draw from the padding of a model's head
            return b""
        return self._bytes[self._ends[token] : self._ends[token + 1]]

    def spelling(self, token: int) -> bytes:
        """As `token_bytes`, with special tokens written out."""
        return self._spellings[token].encode() if token in self._spellings else self.token_bytes(token)

    def _compose(self, text: str) -> str:
        """The IR's NFC leaves combining marks out of order, as they often are in Arabic, Hindi and Thai."""
        pieces = self._added_pattern.split(text)
        # Only the text between added tokens is composed, and composing must not spell a new one.
        pieces[::2] = [self._added_pattern.sub(_marked, unicodedata.normalize("NFC", piece)) for piece in pieces[::2]]
        return "".join(pieces)

    def _spell_vocabulary(self, path: Path) -> tuple[bytes, np.ndarray]:
        """One run of the detokenizer over every token, which then costs a slice for each token streamed."""
        model = text_core().read_model(path)
        begins, ends, data = model.output(0).node.input_value(0).node.input_values()
        unpacked = ov.Model([begins, ends, data], model.get_parameters())
        # After another token, a word keeps the leading space that some decoders strip from the start.
        anchor = self.encode("a")[-1]
        pairs = np.stack([np.full(self.vocabulary.size + 1, anchor), np.arange(-1, self.vocabulary.size)], axis=1)
        pairs[0, 1] = anchor
        begins, ends, data = text_core().compile_model(unpacked, "CPU", _PROPERTIES)(pairs).to_tuple()
        text = data.tobytes()
        skip = text[begins[0] : ends[0]].index(b"a") + 1
        pieces = [text[begin + skip : end] for begin, end in zip(begins[1:].tolist(), ends[1:].tolist(), strict=True)]
        return b"".join(pieces), np.cumsum([0, *map(len, pieces)], dtype=np.int32)
