"""A checkpoint on the Hugging Face hub.

`hf_hub_download` starts a file again after an interruption, so the library's ranged download is used directly.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import HfFileMetadata, http_get
from huggingface_hub.utils import build_hf_headers

from ovserve.converters.manifest import CONFIG, describe_file
from ovserve.converters.source import Source
from ovserve.graphs.errors import ModelError

# Left on, the library tells the hub which other tools are installed and running.
hub.constants.HF_HUB_DISABLE_TELEMETRY = True


class HubSource(Source):
    def __init__(self, repo_id: str, downloads: Path) -> None:
        """Files that the hub's own cache lacks go to `downloads`, where a later attempt resumes them."""
        self.name = repo_id
        self.revision = "main"
        self._downloads = downloads
        self._paths: dict[str, Path | None] = {}
        with self._explained():
            self.revision = self._metadata(CONFIG).commit_hash or self.revision

    def find(self, file: str) -> Path | None:
        if file not in self._paths:
            with self._explained():
                self._paths[file] = self._fetch(file)
        return self._paths[file]

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _metadata(self, file: str) -> HfFileMetadata:
        return hub.get_hf_file_metadata(self._url(file), library_name="ovserve")

    def _fetch(self, file: str) -> Path | None:
        if isinstance(cached := hub.try_to_load_from_cache(self.name, file, revision=self.revision), str):
            return Path(cached)
        try:
            metadata = self._metadata(file)
        except errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            raise
        path = self._downloads / self.revision / file
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as output:
            if output.tell() != metadata.size:
                headers = build_hf_headers(library_name="ovserve")
                sizes = {"resume_size": output.tell(), "expected_size": metadata.size}
                http_get(self._url(file), output, headers=headers, displayed_filename=file, **sizes)  # type: ignore[arg-type]
        # The tag of a large file is its SHA-256.
        if re.fullmatch("[0-9a-f]{64}", metadata.etag or "") and describe_file(path).sha256 != metadata.etag:
            raise ModelError(f"{file} of {self.name} arrived damaged; pull again.")
        return path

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
            if (status := error.response.status_code) in (401, 403, 404):
                advice = "check the spelling, or set HF_TOKEN if it is private"
                raise ModelError(f"{name} is not a folder, and the hub doesn't offer it: {advice}.") from error
            raise HubUnreachableError(f"The hub answered {status} for {name}; pull again to resume.") from error
        except (httpx2.TransportError, errors.OfflineModeIsEnabled) as error:
            raise HubUnreachableError(f"The hub can't be reached for {name}; pull again to resume.") from error


class HubUnreachableError(ModelError):
    """Nothing is wrong with the model, so what has been downloaded is worth keeping."""
