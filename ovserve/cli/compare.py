"""`compare`."""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from ovserve.backends.native import NativeBackend
from ovserve.backends.opening import open_backend
from ovserve.bench.divergence import PASSAGE_TOKENS, Divergence, combined, divergence, passage_logits, sample_texts
from ovserve.chat.tokenizer import Tokenizer
from ovserve.cli.common import given_fields, print_table
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.errors import ModelError
from ovserve.repository.repository import Repository
from ovserve.system.machine import usable_memory

_MOST_PASSAGES = 8  # of each text


def compare(options: Namespace) -> None:
    settings = EngineConfig(**given_fields(options, EngineConfig), context_length=PASSAGE_TOKENS, speculation=False)
    reference, other = (_open(options, model, settings) for model in (options.reference, options.model))
    vocabulary = reference.stored.manifest.vocabulary
    if vocabulary != other.stored.manifest.vocabulary:
        raise ModelError("The two models have different vocabularies, so their predictions can't be compared.")
    tokenizer, passages = Tokenizer(reference.stored.folder, vocabulary), []
    for name, text in ({str(path): _read(path) for path in options.text or []} or sample_texts()).items():
        tokens, size = tokenizer.encode(text), PASSAGE_TOKENS - len(vocabulary.prompt_prefix)
        starts = range(0, len(tokens), size)[:_MOST_PASSAGES]
        passages += [(name, vocabulary.prompt_prefix + tokens[start : start + size]) for start in starts]

    # One model is in memory at a time, and the first one's logits wait on disk.
    found: dict[str, list[Divergence]] = {}
    with tempfile.TemporaryFile() as kept:
        for logits in passage_logits(
            reference, usable_memory(settings.memory_limit), [tokens for _, tokens in passages]
        ):
            np.save(kept, logits)
        kept.seek(0)
        for index, logits in enumerate(
            passage_logits(other, usable_memory(settings.memory_limit), [t for _, t in passages])
        ):
            found.setdefault(passages[index][0], []).append(divergence(np.load(kept), logits))
    totals = {name: combined(parts) for name, parts in found.items()}
    totals["all"] = combined(list(totals.values()))
    rows = [(name, str(total.tokens), f"{total.kl:.4f}", f"{total.same_top:.1%}") for name, total in totals.items()]
    print_table([("TEXT", "TOKENS", "KL DIVERGENCE", "SAME TOP TOKEN"), *rows])


def _open(options: Namespace, model: str, settings: EngineConfig) -> NativeBackend:
    backend = open_backend(Repository(options.repo).resolve(model), ModelConfig(generation=settings))
    if not isinstance(backend, NativeBackend):
        raise ModelError(f"{model} doesn't run on ovserve's own engine, which is what this compares.")
    return backend


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text.") from error
    if not text:
        raise ModelError(f"{path} is empty.")
    return text
