"""Sits out a hub's rate limits and outages, for all the threads of a pull together."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

T = TypeVar("T")
logger = logging.getLogger(__name__)

_OUTAGE_SECONDS = 180
_UNREACHED_SECONDS = 60  # before any answer, the likelier cause is that there is no network
_LIMITED_SECONDS = 3600  # Hugging Face counts in windows of five minutes
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15


class ExpiredAddressError(httpx.HTTPError):
    """The next try resolves the file again."""


class Retries:
    def __init__(self) -> None:
        self.stopped = self._answered = False
        self._lock = threading.Lock()
        self._announced_until = 0.0

    def run(self, request: Callable[[], T]) -> T:
        """Raises the request's own error when waiting can't help, or hasn't."""
        pause, tries, outage, limited = _FIRST_PAUSE, 0, 0.0, 0.0
        while True:
            try:
                tries, started = tries + 1, time.monotonic()
                result, self._answered = request(), True
                return result
            except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
                # The library's downloads wrap the error of a request that failed.
                cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
                response = getattr(cause, "response", None)
                self._answered |= response is not None
                if isinstance(cause, ExpiredAddressError) and tries == 1:
                    continue
                if self.stopped or not _may_pass(cause, response):
                    raise
                told = _told_to_wait(response) if response is not None else None
                seconds, pause = told or pause, min(2 * pause, _LONGEST_PAUSE)
                if told or (response is not None and response.status_code == 429):
                    limited += seconds
                else:
                    outage += seconds + min(time.monotonic() - started, _LONGEST_PAUSE)
                if limited > _LIMITED_SECONDS or outage > (_OUTAGE_SECONDS if self._answered else _UNREACHED_SECONDS):
                    raise
                self._wait(seconds, response)

    def _wait(self, seconds: float, response: httpx.Response | None) -> None:
        until = time.monotonic() + seconds
        with self._lock:
            if seconds > 1 and until > self._announced_until + 1:  # not for a hiccup, nor once for each thread
                self._announced_until = until
                logger.warning("%s; waiting %.0f s.", describe(response), seconds)
        while not self.stopped and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.25))


def describe(response: httpx.Response | None) -> str:
    if response is None:
        return "The hub can't be reached"
    if response.status_code != 429:
        return f"The hub answered {response.status_code}"
    hint = "" if "Authorization" in response.request.headers else ", which is higher with HF_TOKEN set,"
    return f"The hub's rate limit{hint} has been reached"


def _may_pass(error: BaseException | None, response: httpx.Response | None) -> bool:
    if response is not None:
        return response.status_code in (408, 429) or (response.status_code >= 500 and response.status_code != 501)
    lasting = isinstance(error, httpx.UnsupportedProtocol) or "CERTIFICATE_VERIFY_FAILED" in str(error)
    return isinstance(error, httpx.TransportError | ExpiredAddressError) and not lasting


def _told_to_wait(response: httpx.Response) -> float | None:
    """With a second to spare, as the hub rounds down."""
    if response.status_code == 429 and (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    with suppress(KeyError, ValueError):
        told = response.headers["Retry-After"].strip()
        return max(0, int(told) if told.isdigit() else parsedate_to_datetime(told).timestamp() - time.time()) + 1
    return None
