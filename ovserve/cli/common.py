"""What several commands share."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any


def given_fields(options: Namespace, kind: type, exclude: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a dataclass that the command line sets."""
    given = {field.name: getattr(options, field.name, None) for field in fields(kind) if field.name not in exclude}
    return {name: value for name, value in given.items() if value is not None}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
