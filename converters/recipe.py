"""Which weights get how many bits."""

from fnmatch import fnmatchcase
from importlib.resources import files

import msgspec

from ovserve.common.manifest import Bits, Recipe
from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.weights import INPUT_SCALES, SCALES, Matrix, Tensor, is_routed

DEFAULT_PRECISION = "int4"
_RECIPES = files("ovserve.configs.recipes")
_SMALLEST_GROUP = 32


def choose_bits(recipe: Recipe, name: str, columns: int) -> tuple[Bits, int]:
    """The bits of a weight, and how many columns share a scale."""
    bits = next((bits for pattern, bits in recipe.overrides.items() if fnmatchcase(name, pattern)), recipe.bits)
    if bits != 4:
        return bits, columns
    group: int = recipe.group
    while columns % group:
        group //= 2
    return (4, group) if group >= _SMALLEST_GROUP else (8, columns)


def rescoring_stage(recipe: Recipe, model: Architecture) -> str | None:
    """The stage whose 8-bit rows refine a 4-bit head."""
    if choose_bits(recipe, "head", model.hidden)[0] != 4:
        return None
    return "embeddings" if model.tied else "head_rows"


class RecipeOutline:
    """The types and shapes that a recipe gives the weights."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        bits, group = choose_bits(self._recipe, name, columns)
        if bits == 16:
            return Matrix(Tensor(name, "f16", (rows, columns)))
        values, scales = (
            Tensor(name, f"i{bits}", (rows, columns)),
            Tensor(name + SCALES, "f16", (rows, columns // group)),
        )
        calibrated = self._recipe.calibrated and bits == 4 and not is_routed(name)
        return Matrix(values, scales, None, Tensor(name + INPUT_SCALES, "f32", (1, columns)) if calibrated else None)

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, "f32", shape)


def precisions() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _RECIPES.iterdir() if file.name.endswith(".toml"))


def load_recipe(precision: str) -> Recipe:
    if precision not in precisions():
        raise ModelError(f"There is no precision '{precision}'; choose from {', '.join(precisions())}.")
    return msgspec.toml.decode((_RECIPES / f"{precision}.toml").read_bytes(), type=Recipe)
