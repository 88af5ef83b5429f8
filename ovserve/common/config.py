"""How a model is loaded."""

import re
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from importlib.resources.abc import Traversable
from typing import Any, Literal, TypeVar

import msgspec

from ovserve.common.manifest import Task
from ovserve.errors import ModelError

T = TypeVar("T")
C = TypeVar("C", bound="DeviceConfig")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_COUNTS = (
    "context_length",
    "memory_limit",
    "max_sequences",
    "threads",
    "cache_limit",
    "step_tokens",
    "max_tokens",
    "image_pixels",
)
EngineName = Literal["auto", "genai"]
Pooling = Literal["cls", "mean", "last", "max"]


@dataclass(frozen=True)
class DeviceConfig:
    """What every backend takes."""

    device: str = "AUTO"
    _: KW_ONLY
    threads: int | None = None
    exact: bool = False  # float32 activations and KV cache, for comparing logits
    plugin_config: dict[str, Any] = field(default_factory=dict)  # for models that OpenVINO runs whole

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.device.strip().upper())
        for name, value in vars(self).items():
            if name in _COUNTS and value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class ContextConfig(DeviceConfig):
    """For a model that takes tokens."""

    context_length: int | None = None
    context_ceiling: bool = False  # a model that can't have `context_length` gets less, and isn't refused

    def context_within(self, longest: int | None) -> int | None:
        """The context that was asked for, if any, of a model that takes `longest`."""
        asked = self.context_length
        if asked and longest and asked > longest and not self.context_ceiling:
            raise ModelError(f"The context length {asked} is more than the model's {longest}.")
        return asked and min(asked, longest or asked)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(ContextConfig):
    """For generation."""

    engine: EngineName = "auto"
    memory_limit: int | None = None  # bytes for the weights and caches
    shares_memory: bool = False  # with the other models of a server
    cache_limit: int | None = None  # bytes
    max_sequences: int = 64
    step_tokens: int | None = None  # the token budget of a step; None lets the device choose
    max_tokens: int | None = None  # the longest reply
    prefix_cache: bool = True
    speculation: bool = True
    image_pixels: int = 2**21  # a larger image is scaled down
    media_hosts: tuple[str, ...] = ()  # where images may be fetched from
    media_folder: str | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ContextConfig):
    """For embeddings and reranking."""

    pooling: Pooling | None = None
    default_pooling: Pooling | None = None  # for a model that names none
    normalize: bool | None = None
    truncate: bool = False
    max_chunks: int = 10_000


@dataclass(frozen=True, kw_only=True)
class ClassicConfig(DeviceConfig):
    """For a model of tensors. A dict is by input, and a string is for the only one."""

    shape: str | dict[str, str] | None = None
    batch_size: int | str | None = None
    layout: str | dict[str, str] | None = None
    parallel_calls: int | None = None


@dataclass(frozen=True)
class ModelConfig:
    """A config for each kind of backend, since a model's kind is known only once its files have been read."""

    task: Task | None = None  # instead of what the model's files say
    generation: EngineConfig = field(default_factory=EngineConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    classic: ClassicConfig = field(default_factory=ClassicConfig)

    @classmethod
    def of(cls, **settings: Any) -> "ModelConfig":
        return cls().updated(**settings)

    def updated(self, **settings: Any) -> "ModelConfig":
        """Each setting goes to every config that has a field of its name."""
        if unknown := settings.keys() - SETTINGS:
            raise TypeError(f"There is no setting named {min(unknown)}.")

        def update(part: C) -> C:
            return replace(part, **{name: value for name, value in settings.items() if name in vars(part)})

        return ModelConfig(
            settings.get("task", self.task), update(self.generation), update(self.encoder), update(self.classic)
        )

    @property
    def concurrency(self) -> int:
        """How many sequences or calls a server counts as running, and not as queued."""
        return self.generation.max_sequences


# A flag, an OVMS option and a key of a cluster file each stand for one of these.
SETTINGS = {"task"} | {each.name for kind in (EngineConfig, EncoderConfig, ClassicConfig) for each in fields(kind)}


def parse_size(text: str) -> int:
    """`12GiB` and `12G` count in 1,024s, and `12GB` in 1,000s."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(ib|b|i|)", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a size; write it like 12GiB.")
    if not (match[2] or match[3]) and float(match[1]) < 2**20:
        raise ValueError(f"'{text}' has no unit; write it like {match[1]}GiB, with no space or in quotes.")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS[match[2]])


def read_toml(file: Traversable, kind: type[T]) -> T:
    try:
        return msgspec.toml.decode(file.read_text(encoding="utf-8-sig"), type=kind)
    except UnicodeDecodeError as error:
        raise ModelError(f"{file} is not valid: it must be saved as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise ModelError(f"{file} is not valid: {str(error).replace('`$.', '`')}.") from error
