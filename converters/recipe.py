"""Which weights get how many bits."""

from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Literal

import msgspec

from ovserve.graphs.errors import ModelError

DEFAULT_PRECISION = "int4"
_RECIPES = files("ovserve.configs.recipes")
_SMALLEST_GROUP = 32

Bits = Literal[4, 8, 16]


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bits: Bits
    group: Literal[32, 64, 128] = 128
    overrides: dict[str, Bits] = {}

    def choose(self, name: str, columns: int) -> tuple[Bits, int]:
        """The bits of a weight, and how many columns share a scale."""
        bits = next((bits for pattern, bits in self.overrides.items() if fnmatchcase(name, pattern)), self.bits)
        if bits != 4:
            return bits, columns
        group: int = self.group
        while columns % group:
            group //= 2
        return (4, group) if group >= _SMALLEST_GROUP else (8, columns)


def precisions() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _RECIPES.iterdir() if file.name.endswith(".toml"))


def load_recipe(precision: str) -> Recipe:
    if precision not in precisions():
        raise ModelError(f"There is no precision '{precision}'; choose from {', '.join(precisions())}.")
    return msgspec.toml.decode((_RECIPES / f"{precision}.toml").read_bytes(), type=Recipe)
