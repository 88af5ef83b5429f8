"""The bytes that an image's URL stands for. A client can reach only what the operator has allowed."""

import base64
import http.client
import string
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ovserve.common.allowance import borrowed, is_abandoned, spend
from ovserve.common.config import EngineConfig
from ovserve.errors import RequestError

MAX_BYTES = 32 << 20
_FETCH_SECONDS = 20
_LONGEST_PATH = 16 << 10
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_media(url: str, settings: EngineConfig) -> bytes:
    scheme = url[:8].lower()
    try:
        if scheme.startswith(("http://", "https://")):
            data = _fetch(url, settings.media_hosts)
            spend(len(data))
            return data
        if scheme.startswith("file:"):
            return _read_file(url, settings.media_folder)
        if scheme.startswith("data:vid"):
            raise RequestError("Video is not supported; send images.", "messages")
        # Some protocols send bare base64, and some clients wrap its lines or drop its padding.
        spend(len(url))
        with borrowed(3 * len(url)):
            text = (url.partition(",")[2] if scheme.startswith("data:") else url).encode("ascii")
            text = text.translate(_URL_SAFE, string.whitespace.encode()).rstrip(b"=")
            return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError("An image must be a data URL, as in data:image/png;base64,...", "messages") from error


def _fetch(url: str, hosts: tuple[str, ...]) -> bytes:
    """The host that is checked is the one that is connected to, and no redirect is followed."""
    parts, deadline = urlsplit(url), time.monotonic() + _FETCH_SECONDS
    if not {parts.hostname, f"{parts.hostname}:{parts.port}"} & set(map(str.lower, hosts)) or not parts.hostname:
        raise RequestError(
            f"Images aren't fetched from {parts.hostname}; send a data URL, or see --media-hosts.", "messages"
        )
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    data = bytearray()
    try:
        with borrowed(MAX_BYTES), closing(kind(parts.hostname, parts.port, timeout=_FETCH_SECONDS)) as connection:
            connection.request(
                "GET",
                parts._replace(scheme="", netloc="", fragment="").geturl() or "/",
                headers={"User-Agent": "ovserve"},
            )
            if (response := connection.getresponse()).status != 200:
                raise RequestError(f"{parts.hostname} answered {response.status} for an image.", "messages")
            while piece := response.read1(1 << 16):
                data += piece
                if len(data) > MAX_BYTES or time.monotonic() > deadline or is_abandoned():
                    raise RequestError(
                        f"An image must come within {MAX_BYTES >> 20} MiB and {_FETCH_SECONDS} s.", "messages"
                    )
    except (OSError, http.client.HTTPException) as error:
        raise RequestError(f"An image can't be fetched from {parts.hostname}: {error}.", "messages") from error
    return bytes(data)


def _read_file(url: str, folder: str | None) -> bytes:
    # Before Python 3.13, a loop of links is a RuntimeError. A NUL is a ValueError.
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(url2pathname(urlsplit(url[:_LONGEST_PATH]).path))
        # On Windows, even resolving a network path would connect to its host.
        if folder and len(url) < _LONGEST_PATH and (not path.drive.startswith("\\") or path.is_relative_to(folder)):
            path = path.resolve(strict=True)
            if (
                path.is_relative_to(Path(folder).resolve())
                and path.is_file()
                and (size := path.stat().st_size) <= MAX_BYTES
            ):
                spend(size)
                return path.read_bytes()
    # One answer for every case, so that it tells nothing about the files outside.
    raise RequestError(f"A file must be in the server's --media-folder, and under {MAX_BYTES >> 20} MiB.", "messages")
