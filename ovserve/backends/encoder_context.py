"""How many tokens an embedding model or a reranker takes."""

from ovserve.common.config import EncoderConfig
from ovserve.common.manifest import CONFIG
from ovserve.converters.source import Source

_UNSTATED_CONTEXT = 512
# These count their positions from just after the padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "mpnet", "camembert")


def encoder_context(source: Source, settings: EncoderConfig) -> int:
    config = source.read_json(CONFIG)
    positions = config.get("max_position_embeddings") or _UNSTATED_CONTEXT
    positions -= 2 * (config.get("model_type") in _OFFSET_POSITIONS)
    trained = source.read_json("sentence_bert_config.json", optional=True).get("max_seq_length") or positions
    usual: int = min(positions, trained)
    return settings.context_within(usual if settings.context_ceiling else positions) or usual
