"""A checkpoint on the Hugging Face hub, read by HTTP range. Files in the hub's own cache are used from there."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ovserve.converters.manifest import CONFIG
from ovserve.converters.source import InterruptedPullError, Source, read_range
from ovserve.graphs.errors import ModelError

# Left on, the library tells the hub which other tools are installed and running.
hub.constants.HF_HUB_DISABLE_TELEMETRY = True

_RETRY_SECONDS = (0, 0.5, 2, 5)


class HubSource(Source):
    def __init__(self, repo_id: str) -> None:
        super().__init__()
        self.name, self.revision = repo_id, "main"
        self._sizes: dict[str, int | None] = {}
        # The hub redirects to a signed address. Keeping it spares the hub's rate limit thousands of requests.
        self._locations: dict[str, str] = {}
        self._headers = build_hf_headers(library_name="ovserve")
        with self._explained():
            self.revision = hub.get_hf_file_metadata(self._url(CONFIG), headers=self._headers).commit_hash or "main"

    def size(self, file: str) -> int | None:
        if file not in self._sizes:
            with self._explained():
                self._sizes[file] = path.stat().st_size if (path := self._cached(file)) else self._remote_size(file)
        return self._sizes[file]

    def _read(self, file: str, offset: int, length: int) -> bytes:
        if path := self._cached(file):
            return read_range(path, offset, length)
        for pause in _RETRY_SECONDS:
            try:
                return self._get(file, offset, length)
            except (httpx.HTTPError, errors.HfHubHTTPError):
                self._locations.pop(file, None)  # it may have expired
                time.sleep(pause)
        with self._explained():
            return self._get(file, offset, length)

    def fetch(self, patterns: list[str], download: Path) -> Path:
        with self._explained():
            hub.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns, local_dir=download)
        return download

    def _get(self, file: str, offset: int, length: int) -> bytes:
        url = self._locations.get(file) or self._url(file)
        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        if urlsplit(url)[:2] == urlsplit(self._url(file))[:2]:  # the token is for the hub alone
            headers |= self._headers
        options = {"follow_redirects": True, "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with hub.get_session().stream("GET", url, headers=headers, **options) as response:  # type: ignore[arg-type]
            hf_raise_for_status(response)
            if response.status_code != 206 and length != self._sizes[file]:
                raise ModelError(f"This hub doesn't serve ranges of files; download {self.name}, and pull the folder.")
            data = response.read()
        if len(data) != length:
            raise httpx.ReadError("the reply was cut short")
        self._locations[file] = str(response.url)
        return data

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _cached(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _remote_size(self, file: str) -> int | None:
        try:
            return hub.get_hf_file_metadata(self._url(file), headers=self._headers).size
        except errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except errors.HFValidationError as error:
            raise ModelError(f"'{name}' is neither a folder nor a Hugging Face id.") from error
        except errors.GatedRepoError as error:
            raise ModelError(f"{name} is gated: accept its terms on Hugging Face, then set HF_TOKEN.") from error
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"{name} has no {CONFIG}, so it is not a Transformers checkpoint.") from error
        except errors.HfHubHTTPError as error:
            if (status := error.response.status_code) in (401, 403, 404) and not self._sizes:
                advice = "check the spelling, or set HF_TOKEN if it is private"
                raise ModelError(f"{name} is not a folder, and the hub doesn't offer it: {advice}.") from error
            raise InterruptedPullError(f"The hub answered {status} for {name}; pull again to resume.") from error
        except (httpx.HTTPError, errors.OfflineModeIsEnabled) as error:
            raise InterruptedPullError(f"The hub can't be reached for {name}; pull again to resume.") from error
