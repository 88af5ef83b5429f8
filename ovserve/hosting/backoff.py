"""Exponential back-off: how each candidate of a model has failed, and when it may be retried."""

import time
from dataclasses import dataclass

from ovserve.catalog.scanning import Candidate
from ovserve.errors import DamagedError, ModelError, UnavailableError

_MAX_RETRY_SECONDS = 60
# A retry may hold up the requests of the fallback version, so then they grow rarer still.
_MAX_FALLBACK_SECONDS = 3600
# A worker that has run this long starts its count afresh.
_STABLE_SECONDS = 60


@dataclass
class _Record:
    error: ModelError | None = None
    count: int = 0
    failed_at: float = 0
    delay: float = 0  # it doubles with each failure
    touched: int = 0  # when its files had last changed

    def remaining(self, longest: float) -> float:
        return max(0, self.failed_at + min(self.delay, longest) - time.monotonic())


class Backoff:
    def __init__(self) -> None:
        self._records: dict[Candidate, _Record] = {}
        self.ever_loaded: set[Candidate] = set()

    def error(self, candidate: Candidate) -> ModelError | None:
        record = self._records.get(candidate)
        # It is raised for one request after another, and would keep all their frames.
        return record.error.with_traceback(None) if record and record.error else None

    def is_broken(self, candidate: Candidate) -> bool:
        """It gives its place to an older version: until they change if its files are bad, and else for a while."""
        record = self._records.get(candidate)
        if not record or not record.error or isinstance(record.error, UnavailableError):
            return False
        return isinstance(record.error, DamagedError) or record.remaining(_MAX_FALLBACK_SECONDS) > 0

    def wait(self, candidate: Candidate) -> float:
        record = self._records.get(candidate)
        return record.remaining(_MAX_RETRY_SECONDS) if record else 0

    def loaded(self, candidate: Candidate) -> None:
        self._records.setdefault(candidate, _Record()).error = None
        self.ever_loaded.add(candidate)

    def failed_to_load(self, candidate: Candidate, error: ModelError) -> bool:
        """Whether the error is of a new kind, and so worth logging."""
        is_new = type(error) is not type(self.error(candidate))
        self._back_off(candidate, error, first_wait=1)
        return is_new

    def crashed(self, candidate: Candidate, lifetime: float) -> float:
        """The seconds until it may start again."""
        if lifetime > _STABLE_SECONDS:
            self._records.pop(candidate, None)
        self.ever_loaded.discard(candidate)
        return self._back_off(candidate, UnavailableError(f"The worker for {candidate.version} is restarting."), 0)

    def keep(self, candidates: list[Candidate]) -> None:
        self._records = {
            candidate: record
            for candidate in candidates
            if (record := self._records.get(candidate))
            and not (isinstance(record.error, DamagedError) and record.touched != candidate.touched)
        }
        self.ever_loaded.intersection_update(candidates)

    def _back_off(self, candidate: Candidate, error: ModelError, first_wait: float) -> float:
        record = self._records.setdefault(candidate, _Record())
        record.delay = 2 ** (record.count - 1) if record.count else first_wait
        record.error, record.count = error, record.count + 1
        record.failed_at, record.touched = time.monotonic(), candidate.touched
        return min(record.delay, _MAX_RETRY_SECONDS)
