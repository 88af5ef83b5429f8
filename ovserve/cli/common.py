"""What several commands share."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ovserve.common.config import SETTINGS


def given_fields(options: Namespace, kind: type, exclude: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a dataclass that the command line sets."""
    return _given(options, {field.name for field in fields(kind)} - set(exclude))


def given_settings(options: Namespace, exclude: Sequence[str] = ()) -> dict[str, Any]:
    """What the command line sets for `ModelConfig.of`."""
    return _given(options, SETTINGS - set(exclude))


def _given(options: Namespace, names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names and value is not None}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
