"""How a model is loaded."""

import re
from dataclasses import dataclass

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Settings:
    device: str = "AUTO"
    context_length: int | None = None
    memory_limit: int | None = None  # bytes for the weights and caches
    max_sequences: int = 64
    threads: int | None = None
    exact: bool = False  # float32 activations and KV cache, for comparing logits

    def __post_init__(self) -> None:
        for name in ("context_length", "memory_limit", "max_sequences", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")


def parse_size(text: str) -> int:
    """`12GiB` and `12G` count in 1,024s, and `12GB` in 1,000s."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(ib|b|i|)", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a size; write it like 12GiB.")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS[match[2]])
