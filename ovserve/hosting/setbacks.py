"""Remembers how each candidate of a model has failed, and when it may be tried again."""

import time
from dataclasses import dataclass

from ovserve.errors import ModelError, UnavailableError
from ovserve.hosting.offers import Candidate

_LONGEST_WAIT_SECONDS = 60
# A worker that has run this long starts its count afresh.
_STABLE_SECONDS = 60


@dataclass
class _Record:
    error: ModelError | None = None
    count: int = 0
    retry_at: float = 0


class Setbacks:
    def __init__(self) -> None:
        self._records: dict[Candidate, _Record] = {}
        self.ever_loaded: set[Candidate] = set()

    def error(self, candidate: Candidate) -> ModelError | None:
        record = self._records.get(candidate)
        # It is raised for one request after another, and would keep all their frames.
        return record.error.with_traceback(None) if record and record.error else None

    def is_broken(self, candidate: Candidate) -> bool:
        """Its own files are at fault, so only a request that can't be served otherwise tries it again."""
        return (error := self.error(candidate)) is not None and not isinstance(error, UnavailableError)

    def wait(self, candidate: Candidate) -> float:
        record = self._records.get(candidate)
        return max(0, record.retry_at - time.monotonic()) if record else 0

    def loaded(self, candidate: Candidate) -> None:
        self._records.setdefault(candidate, _Record()).error = None
        self.ever_loaded.add(candidate)

    def failed_to_load(self, candidate: Candidate, error: ModelError) -> bool:
        """Whether that is news."""
        news = type(error) is not type(self.error(candidate))
        self._back_off(candidate, error, first_wait=1)
        return news

    def crashed(self, candidate: Candidate, lifetime: float) -> float:
        """The seconds until it may start again."""
        if lifetime > _STABLE_SECONDS:
            self._records.pop(candidate, None)
        self.ever_loaded.discard(candidate)
        return self._back_off(candidate, UnavailableError(f"The worker for {candidate.version} is restarting."), 0)

    def keep(self, candidates: list[Candidate]) -> None:
        self._records = {candidate: record for candidate, record in self._records.items() if candidate in candidates}
        self.ever_loaded.intersection_update(candidates)

    def _back_off(self, candidate: Candidate, error: ModelError, first_wait: float) -> float:
        record = self._records.setdefault(candidate, _Record())
        seconds = min(2 ** (record.count - 1), _LONGEST_WAIT_SECONDS) if record.count else first_wait
        record.error, record.count, record.retry_at = error, record.count + 1, time.monotonic() + seconds
        return seconds
