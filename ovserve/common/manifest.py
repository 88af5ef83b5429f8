"""The record of a converted model. These structs are the stored format: change them only with FORMAT."""

import hashlib
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from ovserve.errors import ModelError

T = TypeVar("T")
Task = Literal["generation", "embeddings", "rerank", "tensors"]
Bits = Literal[4, 8, 16]
FORMAT = 1
MANIFEST = "manifest.json"
ORIGIN = "ovserve_origin.json"
CONFIG = "config.json"
TEMPLATE = "chat_template.jinja"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER = "openvino_tokenizer.xml"
DETOKENIZER = "openvino_detokenizer.xml"
# In an export by optimum-intel: a model of text alone, and the text part of one that also sees.
EXPORTED_MODEL, EXPORTED_LANGUAGE_MODEL = "openvino_model.xml", "openvino_language_model.xml"

# The tokenizer IR deletes this text just after it looks for control tokens. Inside one, it makes it plain text.
LITERAL_MARK = "{ovserve:text}"


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bits: Bits
    group: Literal[32, 64, 128] = 128
    calibrated: bool = False
    overrides: dict[str, Bits] = {}


class File(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class AddedToken(msgspec.Struct, frozen=True):
    id: int
    text: str
    special: bool


class Vocabulary(msgspec.Struct, frozen=True):
    size: int  # the model's rows past this are padding
    added: list[AddedToken]
    prompt_prefix: list[int]  # what the tokenizer puts before a plain prompt
    end_tokens: list[int]
    composes: bool  # the tokenizer brings text to Unicode's NFC
    template_variables: dict[str, str]


class ImageSettings(msgspec.Struct, frozen=True):
    min_pixels: int
    max_pixels: int
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


class Origin(msgspec.Struct, frozen=True):
    """The record of a model that is stored as optimum-intel exports it."""

    source: str
    revision: str
    precision: str
    task: Task


class TextSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a manifest that the chat layer reads, whichever engine runs the model."""

    vocabulary: Vocabulary
    sampling: dict[str, int | float]
    images: ImageSettings | None = None  # if there is a vision stage

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))


class Manifest(TextSettings, frozen=True, kw_only=True):
    format: int = FORMAT
    source: str
    revision: str
    precision: str
    recipe: Recipe | None  # an adopted export has none
    layer_stages: list[tuple[int, int]]  # the first layer of each, and the one after its last
    rescoring_stage: str | None  # the stage whose 8-bit rows refine a 4-bit head
    files: dict[str, File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def digest(self) -> str:
        """The same for two folders only if they hold the same files."""
        return hashlib.sha256(msgspec.json.encode(self.files, order="sorted")).hexdigest()


class _Versioned(msgspec.Struct):
    format: int


def read_manifest(folder: Path) -> Manifest:
    if (version := read_record(folder / MANIFEST, _Versioned).format) > FORMAT:
        raise ModelError(f"{folder} is in format {version}, and this ovserve reads up to {FORMAT}; upgrade it.")
    return read_record(folder / MANIFEST, Manifest)


def read_record(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} can't be read: it must be saved as UTF-8.") from error
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"{path} can't be read: {error}.") from error


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        return File(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
