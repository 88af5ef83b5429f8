"""A loaded model: its template, tokenizer and engine."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovserve.chat.generation import Generation
from ovserve.chat.template import ChatTemplate
from ovserve.chat.tokenizer import Tokenizer
from ovserve.converters.manifest import TEMPLATE
from ovserve.engine.engine import Engine
from ovserve.engine.placement import place
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import RequestError
from ovserve.request import Chat, parse_options
from ovserve.settings import Settings

logger = logging.getLogger(__name__)


class LoadedModel:
    def __init__(self, folder: Path, settings: Settings) -> None:
        started = time.monotonic()
        stored = StoredModel(folder)
        vocabulary = stored.manifest.vocabulary
        self._defaults = stored.manifest.sampling
        self.tokenizer = Tokenizer(folder, vocabulary)
        self._template = None
        if (folder / TEMPLATE).is_file():
            self._template = ChatTemplate((folder / TEMPLATE).read_text(encoding="utf-8-sig"), vocabulary)
        placement = place(stored, settings)
        self.engine = Engine(stored, placement)
        try:
            # The first step compiles what is left, and shows a broken model now rather than to a client.
            list(self.complete([[0]], {"max_tokens": 1}).stream())
        except BaseException:
            self.close()
            raise
        logger.info(
            "Loaded %s on %s in %.1f s: a context of %d tokens, %d sequences at once",
            *(folder, placement.description, time.monotonic() - started),
            *(placement.context_length, placement.capacity.sequences),
        )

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
        return Generation(self.engine, self.tokenizer, prompts, parse_options(self._defaults, options), chat=chat)
