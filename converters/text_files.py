"""Writes what the chat layer reads: the config, the template, and the tokenizer as IR."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ovserve.common.manifest import CONFIG, TEMPLATE, TOKENIZER_JSON, TextSettings
from ovserve.converters import text_settings
from ovserve.converters.source import Source
from ovserve.converters.tokenizer import converting_tokenizer


@contextmanager
def writing_text_files(source: Source, folder: Path) -> Iterator[TextSettings]:
    """The tokenizer is converted while the body runs."""
    text = TextSettings(vocabulary=text_settings.read_vocabulary(source), sampling=text_settings.read_sampling(source))
    (folder / CONFIG).write_text(source.read_text(CONFIG), encoding="utf-8")
    if template := text_settings.read_template(source):
        (folder / TEMPLATE).write_text(template, encoding="utf-8")
    # Grammars are compiled against the definition itself.
    (folder / TOKENIZER_JSON).write_text(definition := source.read_text(TOKENIZER_JSON), encoding="utf-8")
    with converting_tokenizer(definition, folder):
        yield text
