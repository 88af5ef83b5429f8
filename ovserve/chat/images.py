"""Decodes an image as a person would see it, at the size that the model takes."""

import hashlib
import io
import math
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import PIL.Image
from cachetools import LRUCache, cached
from PIL import ImageOps

from ovserve.common.allowance import borrowed
from ovserve.common.events import Image
from ovserve.common.manifest import ImageSettings
from ovserve.errors import RequestError

MAX_PIXELS = 80_000_000  # as it is sent
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")
_MAX_ASPECT = 200
# What decoding takes for each pixel: Pillow keeps four bytes, and most kinds of image pass through several copies.
_PLAIN_PIXEL_BYTES, _OTHER_PIXEL_BYTES, _COEFFICIENT_BYTES, _SCALED_PIXEL_BYTES = 8, 20, 8, 12
_LARGE_BYTES = 128 << 20
_ONE_LARGE = threading.Lock()  # outside a server, nothing else bounds how many are decoded at once
# An agent sends the same screenshots in every turn. All models share this, and an image too large for it isn't kept.
_KEPT = LRUCache[tuple[object, ...], Image](64 << 20, lambda image: len(image.pixels))
_KEPT_LOCK = threading.Lock()


def kept_bytes() -> int:
    return int(_KEPT.currsize)


def forget_kept() -> None:
    with _KEPT_LOCK:
        _KEPT.clear()


class ImageReader:
    def __init__(self, settings: ImageSettings, token_side: int, max_pixels: int) -> None:
        self._side, self._most = token_side, min(settings.max_pixels, max_pixels)
        self._least = min(settings.min_pixels, self._most)
        self._kept = cached(_KEPT, self._key, _KEPT_LOCK)(self._decode)

    def count_tokens(self, data: bytes) -> int:
        """From its header alone."""
        with _opened(data) as opened:
            return math.prod(self._fit(*opened.size)) // self._side**2

    def read(self, data: bytes, salt: str = "") -> Image:
        """Its `start` is yet to be set. Every later cache knows it by its digest, so two salts share none of them."""
        return self._kept(data, salt)

    def _key(self, data: bytes, salt: str) -> tuple[object, ...]:
        return _digest(data), salt, self._side, self._least, self._most

    def _decode(self, data: bytes, salt: str) -> Image:
        with _opened(data) as opened:
            whole, scaled = math.prod(opened.size), self._fit(*opened.size)
            # A JPEG can be decoded at a fraction of its size, much faster.
            opened.draft(None, (2 * scaled[0], 2 * scaled[1]))
            plain = (
                opened.format in ("PNG", "JPEG", "MPO") and opened.mode == "RGB" and not opened.has_transparency_data
            )
            size = math.prod(opened.size) * (_PLAIN_PIXEL_BYTES if plain else _OTHER_PIXEL_BYTES)
            size += math.prod(scaled) * _SCALED_PIXEL_BYTES + whole * _COEFFICIENT_BYTES * (
                "progressive" in opened.info
            )
            with borrowed(size), _ONE_LARGE if size > _LARGE_BYTES else nullcontext():
                ImageOps.exif_transpose(opened, in_place=True)
                width, height = self._fit(*opened.size)
                pixels = _to_rgb(opened).resize((width, height), PIL.Image.Resampling.BICUBIC).tobytes()
        digest = _digest(_digest(salt.encode(errors="surrogatepass")), f"{width}x{height}".encode(), pixels)
        return Image(0, height // self._side, width // self._side, digest, pixels)

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """Whole tokens on each side, in the same shape, and within the bounds on its area."""
        side = self._side
        area = round(width / side) * round(height / side) * side**2
        scale = 1.0
        rounded: Callable[[float], int] = round
        if area > self._most:
            scale, rounded = math.sqrt(self._most / (width * height)), math.floor
        elif area < self._least:
            scale, rounded = math.sqrt(self._least / (width * height)), math.ceil
        return side * max(1, rounded(width * scale / side)), side * max(1, rounded(height * scale / side))


@contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as opened:  # this reads only the header
            if opened.width * opened.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            if max(opened.size) > _MAX_ASPECT * min(opened.size):
                raise RequestError(f"An image may be at most {_MAX_ASPECT} times as long as it is wide.", "messages")
            yield opened
    except RequestError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise RequestError(f"An image may have at most {MAX_PIXELS:,} pixels.", "messages") from error
    except PIL.UnidentifiedImageError as error:
        found = "HEIC" if data[4:10] in (b"ftyphe", b"ftypmi") else "in no format that is read"
        raise RequestError(f"An image is {found}; send {', '.join(_FORMATS)}.", "messages") from error
    except (OSError, ValueError, SyntaxError, RuntimeError, EOFError, struct.error) as error:
        raise RequestError(f"An image is cut short or damaged: {error}.", "messages") from error


def _digest(*pieces: bytes) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
