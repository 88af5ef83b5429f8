"""The registry of chat formats. A model's chat template decides which one it has."""

from pathlib import Path

from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.formats.generic import Generic
from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.formats.qwen3_coder import Qwen3Coder
from ovserve.common.manifest import TEMPLATE

# The first that matches wins.
FORMATS: tuple[ChatFormat, ...] = (
    Qwen3Coder(),
    Hermes(),
    Generic(),
)


def detect_format(template: str) -> ChatFormat:
    return next(each for each in FORMATS if each.matches(template))


def read_format(folder: Path) -> ChatFormat:
    """That of a stored model, which may have no template."""
    path = folder / TEMPLATE
    return detect_format(path.read_text(encoding="utf-8") if path.is_file() else "")
