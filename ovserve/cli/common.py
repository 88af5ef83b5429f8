"""What several commands share."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ovserve.settings import Settings


def load_options(options: Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(Settings) if field.name in options}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
