"""Fill-in-the-middle: the prompt that asks for the text between a prefix and a suffix."""

from collections.abc import Sequence
from functools import cached_property

from ovserve.chat.tokenizer import Literals, Tokenizer
from ovserve.errors import RequestError

# The tokens before the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # CodeGemma, Granite 4 and most others
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek-Coder
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_PADDING = ("<|fim_pad|>", "<fim_pad>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = added = tokenizer.added
        self._marks = next((marks for marks in _SPELLINGS if added.keys() >= set(marks)), ())
        self._repository, self._file = (next(filter(added.__contains__, names), "") for names in (_REPOSITORY, _FILE))
        # A model that has finished the middle often goes on to another file.
        self.ends = tuple(added[name] for name in (*self._marks, *_REPOSITORY, *_FILE, *_PADDING) if name in added)

    def write(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]], field: str) -> str:
        """`files` has the names and texts of others that the model should see. All of it stays plain text."""
        if not self._marks:
            raise RequestError("This model's tokenizer has no tokens for fill-in-the-middle.", field)
        plain, (before, after, middle) = self._literals.protect, self._marks
        if files and self._file:
            context = f"{self._repository}project\n" * bool(self._repository)
            context += "".join(f"{self._file}{plain(name)}\n{plain(text)}" for name, text in (*files, ("current", "")))
        else:
            context = plain("".join(f"{text}\n\n" for _, text in files))
        return f"{context}{before}{plain(prefix)}{after}{plain(suffix)}{middle}"

    @cached_property
    def _literals(self) -> Literals:
        # Some tokenizers add runs of white space too, which code needs as they are.
        return Literals([text for text in self._added if text.strip()])
