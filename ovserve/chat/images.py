"""Decodes an image as a person would see it, at the size that the model takes."""

import hashlib
import io
import math
import threading
from collections.abc import Callable

import numpy as np
import PIL.Image
from cachetools import LRUCache, cached
from PIL import ImageOps

from ovserve.converters.manifest import ImageSettings
from ovserve.engine.events import Image
from ovserve.errors import RequestError

MAX_PIXELS = 80_000_000  # as it is sent
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")
_MAX_ASPECT = 200
# An agent sends the same screenshots in every turn.
_KEPT_BYTES = 64 << 20


class ImageReader:
    def __init__(self, settings: ImageSettings, token_side: int, max_pixels: int) -> None:
        self._side, self._most = token_side, min(settings.max_pixels, max_pixels)
        self._least = min(settings.min_pixels, self._most)
        # An image that is too large for it isn't kept.
        self._kept = cached(LRUCache[bytes, Image](_KEPT_BYTES, lambda image: len(image.pixels)), _digest)(self._decode)
        self._lock = threading.Lock()  # one at a time, as a large photo takes hundreds of megabytes

    def read(self, data: bytes) -> Image:
        """Its `start` is yet to be set."""
        with self._lock:
            return self._kept(data)

    def _decode(self, data: bytes) -> Image:
        try:
            with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as opened:  # this reads only the header
                if opened.width * opened.height > MAX_PIXELS:
                    raise PIL.Image.DecompressionBombError
                if max(opened.size) > _MAX_ASPECT * min(opened.size):
                    raise RequestError(
                        f"An image may be at most {_MAX_ASPECT} times as long as it is wide.", "messages"
                    )
                # A JPEG can be decoded at a fraction of its size, much faster.
                opened.draft(None, (2 * self._fit(*opened.size)[0], 2 * self._fit(*opened.size)[1]))
                upright = _to_rgb(ImageOps.exif_transpose(opened))
                width, height = self._fit(*upright.size)
                pixels = upright.resize((width, height), PIL.Image.Resampling.BICUBIC).tobytes()
        except RequestError:
            raise
        except PIL.Image.DecompressionBombError as error:
            raise RequestError(f"An image may have at most {MAX_PIXELS:,} pixels.", "messages") from error
        except PIL.UnidentifiedImageError as error:
            found = "HEIC" if data[4:10] in (b"ftyphe", b"ftypmi") else "in no format that is read"
            raise RequestError(f"An image is {found}; send {', '.join(_FORMATS)}.", "messages") from error
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:
            raise RequestError(f"An image is cut short or damaged: {error}.", "messages") from error
        digest = _digest(f"{width}x{height}".encode() + pixels)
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


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
