"""A checkpoint on the Hugging Face hub, read by HTTP range. Files in the hub's own cache are used from there."""

import io
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ovserve.common.manifest import CONFIG, TEMPLATE, TOKENIZER_JSON
from ovserve.converters.retries import ExpiredAddressError, Retries, describe
from ovserve.converters.source import FolderSource, InterruptedPullError, Source, read_range
from ovserve.errors import ModelError, reason_for

T = TypeVar("T")
# Left on, the library tells the hub which other tools are installed and running.
hub.constants.HF_HUB_DISABLE_TELEMETRY = True

_MOST_REDIRECTS = 10
_EXPIRED = (400, 401, 403, 404, 410)  # as one store or another answers an old signature
# The lack of one of these would change the model, and cause no error.
_SETTINGS = [TEMPLATE, TOKENIZER_JSON, "tokenizer_config.json", "generation_config.json", "preprocessor_config.json"]


@dataclass(frozen=True, eq=False)
class _Address:
    url: str
    size: int | None  # None if there is no such file
    commit: str | None


def open_hub(repo_id: str, revision: str) -> Source:
    try:
        if not hub.is_offline_mode():
            return HubSource(repo_id, revision)
        snapshot = hub.snapshot_download(repo_id, revision=revision, allow_patterns=_SETTINGS, local_files_only=True)
    except errors.HFValidationError as error:
        raise ModelError(f"'{repo_id}' is neither a folder nor a Hugging Face id.") from error
    except errors.LocalEntryNotFoundError as error:
        lack = f"the Hugging Face cache has no whole copy of {repo_id} at '{revision}'"
        raise ModelError(f"HF_HUB_OFFLINE is set, and {lack}; unset it, or run `hf download` first.") from error
    return FolderSource(Path(snapshot), repo_id, Path(snapshot).name)


class HubSource(Source):
    def __init__(self, repo_id: str, revision: str) -> None:
        super().__init__()
        self.name, self.revision = repo_id, revision
        self._headers, self._retries = build_hf_headers(library_name="ovserve"), Retries()
        # The hub redirects to a signed address. Keeping it spares the hub's rate limit thousands of requests.
        self._addresses: dict[str, _Address] = {}
        self._resolving = defaultdict[str, threading.Lock](threading.Lock)
        self._resolve_with, self._found = "HEAD", False
        # From here on the commit is named, as a branch may move during the pull.
        first = self._ask(partial(self._resolve, CONFIG))
        self.revision, self._found = first.commit or revision, True
        self._addresses[CONFIG] = _Address(self._url(CONFIG), first.size, first.commit)

    def size(self, file: str) -> int | None:
        return path.stat().st_size if (path := self._cached(file)) else self._ask(partial(self._address, file)).size

    def files(self) -> list[str]:
        return self._listing

    def _read(self, file: str, offset: int, length: int) -> bytes:
        if path := self._cached(file):
            return read_range(path, offset, length)
        return self._ask(partial(self._get, file, offset, length))

    def fetch(self, patterns: list[str], download: Path) -> Path:
        self._ask(
            lambda: hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns, local_dir=download
            )
        )
        return download

    def close(self) -> None:
        self._retries.stopped = True

    @cached_property
    def _listing(self) -> list[str]:
        def request() -> list[str]:
            try:
                timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
                info = hub.HfApi(library_name="ovserve").model_info(self.name, revision=self.revision, timeout=timeout)
            except errors.HfHubHTTPError as error:
                if error.response.status_code in (401, 403, 404, 405, 501):  # a mirror that serves files alone
                    return []
                raise
            return sorted(sibling.rfilename for sibling in info.siblings or [])

        return self._ask(request)

    def _address(self, file: str) -> _Address:
        with self._resolving[file]:
            if file not in self._addresses:
                self._addresses[file] = self._resolve(file)
            return self._addresses[file]

    def _forget(self, file: str, address: _Address) -> None:
        with self._resolving[file]:
            if self._addresses.get(file) is address:  # or another thread has renewed it
                del self._addresses[file]

    def _resolve(self, file: str) -> _Address:
        """It asks for no range, because an address that is signed for one serves no other."""
        url, commit = self._url(file), None
        for _ in range(_MOST_REDIRECTS):
            with self._open(self._resolve_with, url, {}, follow=False) as response:
                commit = commit or response.headers.get("X-Repo-Commit")
                # A mirror may not say what is missing, but once the model has been found it is the file.
                code = response.headers.get("X-Error-Code", "EntryNotFound" if self._found else None)
                if (response.status_code, code) == (404, "EntryNotFound"):
                    return _Address(url, None, commit)
                hf_raise_for_status(response)
            if not response.has_redirect_location:
                if size := response.headers.get("X-Linked-Size") or response.headers.get("Content-Length"):
                    return _Address(url, int(size), commit)
                break
            url = urljoin(url, response.headers["Location"])
            if size := response.headers.get("X-Linked-Size"):
                return _Address(url, int(size), commit)
        raise ModelError(f"This hub doesn't give the size of {file}; download {self.name}, and pull the folder.")

    def _get(self, file: str, offset: int, length: int) -> bytes:
        address, span, data = self._address(file), f"{offset}-{offset + length - 1}", io.BytesIO()
        headers = {} if length == address.size else {"Range": f"bytes={span}"}
        with self._open("GET", address.url, headers, follow=self._resolve_with == "GET") as response:
            if response.has_redirect_location:  # a mirror that redirects no HEAD
                self._resolve_with = "GET"
            if response.has_redirect_location or (response.status_code in _EXPIRED and response.url != self._url(file)):
                self._forget(file, address)
                raise ExpiredAddressError(f"its storage answered {response.status_code}")
            hf_raise_for_status(response)
            if headers and response.status_code != 206:
                raise ModelError(f"This hub doesn't serve ranges of files; download {self.name}, and pull the folder.")
            given = response.headers.get("Content-Range")
            if response.status_code == 206 and given not in (f"bytes {span}/{address.size}", f"bytes {span}/*"):
                raise InterruptedPullError(
                    f"The hub sent the wrong part of {file} ({given or 'no Content-Range'} for bytes "
                    f"{span}/{address.size}); check any proxy or mirror, and pull again to resume."
                )
            for chunk in response.iter_bytes():
                data.write(chunk)
                if self._retries.stopped or data.tell() > length:
                    break
        if data.tell() != length:
            raise httpx.ReadError("a reply had the wrong length")
        return data.getvalue()

    def _open(
        self, method: str, url: str, headers: dict[str, str], *, follow: bool
    ) -> AbstractContextManager[httpx.Response]:
        own = urlsplit(url)[:2] == urlsplit(hub.constants.ENDPOINT)[:2]  # the token is for the hub alone
        headers = headers | {"Accept-Encoding": "identity"} | (self._headers if own else {})
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        return hub.get_session().stream(method, url, headers=headers, follow_redirects=follow, timeout=timeout)

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _cached(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def _ask(self, request: Callable[[], T]) -> T:
        name = self.name
        try:
            return self._retries.run(request)
        except errors.GatedRepoError as error:
            raise ModelError(f"{name} is gated: accept its terms on Hugging Face, then set HF_TOKEN.") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{name} has no branch, tag or commit '{self.revision}'.") from error
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (401, 403, 404) and not self._found:
                at = "" if self.revision == "main" else f" at '{self.revision}'"
                advice = "check the spelling, or set HF_TOKEN if it is private"
                raise ModelError(f"{name} is not a folder, and the hub doesn't offer it{at}: {advice}.") from error
            raise InterruptedPullError(f"{describe(error.response)} for {name}; pull again to resume.") from error
        except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
            reason = reason_for(error) or type(error).__name__
            raise InterruptedPullError(f"{describe(None)} for {name} ({reason}); pull again to resume.") from error
