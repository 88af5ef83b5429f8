"""A loaded model: its template, tokenizer and engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovserve.chat.generation import Generation
from ovserve.chat.template import ChatTemplate
from ovserve.chat.tokenizer import Tokenizer
from ovserve.converters.manifest import MANIFEST, TEMPLATE, TextSettings, read_record
from ovserve.engine.events import TokenEngine
from ovserve.errors import RequestError
from ovserve.request import Chat, parse_options

# For a model that names no settings. Drawing from the whole vocabulary makes a small model ramble.
_UNSTATED_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}


class LoadedModel:
    def __init__(self, folder: Path, engine: TokenEngine, max_tokens: int | None = None) -> None:
        """It takes over the engine."""
        self.engine, self._template, self._max_tokens = engine, None, max_tokens
        try:
            manifest = read_record(folder / MANIFEST, TextSettings)
            self._defaults = manifest.sampling or _UNSTATED_SAMPLING
            self.tokenizer = Tokenizer(folder, manifest.vocabulary)
            if (folder / TEMPLATE).is_file():
                self._template = ChatTemplate((folder / TEMPLATE).read_text(encoding="utf-8"), manifest.vocabulary)
        except BaseException:
            self.close()
            raise

    def chat(self, chat: Chat, options: Mapping[str, Any]) -> Generation:
        if self._template is None:
            raise RequestError("This model has no chat template; ask for a plain completion.", "messages")
        return self._generation([self.tokenizer.encode(self._template.render(chat))], options, chat=True)

    def complete(self, prompts: list[str] | list[list[int]], options: Mapping[str, Any]) -> Generation:
        """The caller is the template here, so control tokens in a prompt count as such."""
        tokens = [self._encode_plain(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        return self._generation(tokens, options, chat=False)

    def close(self) -> None:
        self.engine.close()

    def _encode_plain(self, prompt: str) -> list[int]:
        tokens, prefix = self.tokenizer.encode(prompt), self.tokenizer.vocabulary.prompt_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def _generation(self, prompts: list[list[int]], options: Mapping[str, Any], *, chat: bool) -> Generation:
        parsed = parse_options(self._defaults | {"max_tokens": self._max_tokens}, options)
        if self._max_tokens and (parsed.max_tokens or 0) > self._max_tokens:
            raise RequestError(f"`max_tokens` may be at most {self._max_tokens} for this model.", "max_tokens")
        return Generation(self.engine, self.tokenizer, prompts, parsed, chat=chat)
