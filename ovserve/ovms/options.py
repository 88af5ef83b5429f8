"""OVMS's options for one model, as our settings. Its flags, config.json and graph.pbtxt share their names."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ovserve.common.config import Pooling
from ovserve.errors import ModelError

_Count = Annotated[int, Meta(ge=1)]
_Size = Annotated[float, Meta(ge=0, le=2**31)]
_ByInput = str | dict[str, str]
# A longer step would gain no speed, and would widen the gaps in other streams.
_MAX_STEP_TOKENS = 256
TASKS = {"text_generation": "generation", "embeddings": "embeddings", "rerank": "rerank"}


def _typed(kind: Any) -> Callable[[Any], Any]:
    return lambda value: msgspec.convert(value, kind, strict=False)


def _json(kind: Any) -> Callable[[Any], Any]:
    """On a command line and in a graph, an object is JSON in a string."""

    def read(value: Any) -> Any:
        is_json = isinstance(value, str) and value.lstrip().startswith("{")
        return msgspec.json.decode(value, type=kind) if is_json else msgspec.convert(value or None, kind | None)

    return read


_READERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "target_device": ("device", lambda value: _typed(str)(value) or None),
    "device": ("device", lambda value: _typed(str)(value) or None),
    "task": ("task", lambda value: TASKS[_typed(Literal[tuple(TASKS)])(value)]),
    "plugin_config": ("plugin_config", _json(dict[str, Any])),
    "max_num_seqs": ("max_sequences", _typed(_Count)),
    "max_num_batched_tokens": ("step_tokens", lambda value: min(_typed(_Count)(value), _MAX_STEP_TOKENS)),
    "cache_size": ("cache_limit", lambda value: int(_typed(_Size)(value) * 2**30) or None),
    "max_tokens_limit": ("max_tokens", _typed(_Count)),
    "enable_prefix_caching": ("prefix_cache", _typed(bool)),
    "pooling": ("pooling", lambda value: _typed(Pooling)(str(value).lower())),
    "normalize": ("normalize", _typed(bool)),
    "normalize_embeddings": ("normalize", _typed(bool)),
    "truncate": ("truncate", _typed(bool)),
    "max_allowed_chunks": ("max_chunks", _typed(_Count)),
    "max_position_embeddings": ("context_length", _typed(_Count)),
    "shape": ("shape", _json(_ByInput)),
    "layout": ("layout", _json(_ByInput)),
    "batch_size": ("batch_size", _typed(int | str)),
    "nireq": ("parallel_calls", lambda value: int(_typed(_Size)(value)) or None),
}
# These tune OVMS, or name what ovserve finds by itself. Each has the values under which replies are the same.
_NEEDLESS: dict[str, Any] = {
    "dynamic_split_fuse": bool,
    "cache_interval_multiplier": int,
    "best_of_limit": int,
    "num_streams": Any,
    "allow_cache": bool,
    "enable_tool_guided_generation": bool,
    "kv_cache_precision": Literal["", "u8", "f16"],
    "pipeline_type": Literal["AUTO", "LM", "VLM", "LM_CB", "VLM_CB"],
    "chat_template_mode": Literal["JINJA", "MINJA"],
    "tool_parser": Literal["", "hermes3", "qwen3coder"],
    "reasoning_parser": Literal["", "qwen3"],
}
NAMES = (*_READERS, *_NEEDLESS)


def translate(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    settings = {}
    for name, value in options.items():
        try:
            if name in _READERS:
                field, read = _READERS[name]
                settings[field] = read(value)
            elif name in _NEEDLESS:
                _typed(_NEEDLESS[name])(value)
            else:
                raise ModelError(f"ovserve doesn't support `{name}`; remove it from {where}.")
        except msgspec.DecodeError as error:
            raise ModelError(f"ovserve doesn't support {value!r} for `{name}` in {where} ({error}).") from error
    return {field: value for field, value in settings.items() if value is not None}
