"""What a model is for, read from its own files."""

import json
from typing import Any

from ovserve.common.manifest import CONFIG, EXPORTED_LANGUAGE_MODEL, TOKENIZER_JSON, Task
from ovserve.converters.source import Source
from ovserve.errors import ModelError
from ovserve.graphs.families import has_graph

MODULES = "modules.json"


def read_task(source: Source) -> Task:
    config, modules = source.read_json(CONFIG), read_modules(source)
    head = str(next(iter(config.get("architectures") or []), ""))
    if "Pooling" in modules:
        return "embeddings"
    # A classifier that names no labels has two.
    if "LogitScore" in modules or (head.endswith("SequenceClassification") and len(config.get("id2label", "")) == 1):
        return "rerank"
    if head.endswith(("ForCausalLM", "LMHeadModel")) or source.has(EXPORTED_LANGUAGE_MODEL):
        return "generation"
    if has_graph(config) and not head.endswith(("Model", "Classification")):
        return "generation"
    plain_encoder = head.endswith(("Model", "ForMaskedLM")) and not config.get("is_encoder_decoder")
    return "embeddings" if plain_encoder and source.has(TOKENIZER_JSON) else "tensors"


def read_modules(source: Source) -> dict[str, str]:
    """The steps of a sentence-transformers model, by class, each with its folder."""
    try:
        modules: Any = json.loads(source.read_text(MODULES)) if source.has(MODULES) else []
        return {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{MODULES} of {source.name} is truncated or not a list of modules.") from error
