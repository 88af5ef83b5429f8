"""The registry of families. docs/families.md says how to add one."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture

# Each family's class, and the values of `model_type` that it reads.
FAMILIES = {
    "llama:Llama": ("llama",),
    "mistral:Mistral": ("mistral", "ministral"),
    "qwen2:Qwen2": ("qwen2",),
    "qwen3:Qwen3": ("qwen3",),
    "qwen3:Qwen3Moe": ("qwen3_moe",),
    "qwen3_5:Qwen35": ("qwen3_5", "qwen3_5_text"),
    "qwen3_5:Qwen35Moe": ("qwen3_5_moe", "qwen3_5_moe_text"),
    "qwen3_next:Qwen3Next": ("qwen3_next",),
}


def family_of(config: Mapping[str, Any]) -> type[Architecture] | None:
    name = next((name for name, types in FAMILIES.items() if config.get("model_type") in types), None)
    return resolve_name(f"{__name__}.{name}") if name else None


def has_graph(config: Mapping[str, Any]) -> bool:
    """Whether our own engine runs a checkpoint that has this config."""
    return any(config.get("model_type") in types for types in FAMILIES.values())


def adopts_export(config: Mapping[str, Any]) -> bool:
    """The same for an export by optimum-intel."""
    family = family_of(config)
    return family is not None and family.adopts_exports


def read_architecture(config: dict[str, Any]) -> Architecture:
    if not (family := family_of(config)):
        known = ", ".join(name for types in FAMILIES.values() for name in types)
        raise ModelError(
            f"The model type '{config.get('model_type')}' has no graph in ovserve; the types that do are {known}."
        )
    try:
        return family.read(config)
    except (ValueError, ArithmeticError, LookupError, TypeError) as error:  # a type that is wrong, or an absurd size
        raise ModelError(f"config.json is not valid: {error}.") from error
