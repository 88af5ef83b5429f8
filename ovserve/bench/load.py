"""Sends streamed chat requests and times their tokens."""

import asyncio
import json
import statistics
import time
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from ovserve.bench.prompts import unique_prompt

# Typical of a chat without thinking. min_p is named because servers' defaults differ.
SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.0, "presence_penalty": 1.5}
_SILENCE_SECONDS = 900


class BenchError(OSError):
    """The server can't be timed."""


@dataclass(frozen=True)
class Workload:
    clients: int
    prompt_tokens: int  # the chat template included
    output_tokens: int


WORKLOADS = {
    "stream": Workload(clients=1, prompt_tokens=32, output_tokens=128),
    "prompt": Workload(clients=1, prompt_tokens=1024, output_tokens=1),
    "clients": Workload(clients=16, prompt_tokens=128, output_tokens=128),
}


@dataclass(frozen=True)
class Result:
    """The token counts are the server's own, for each request."""

    clients: int
    prompt_tokens: float
    output_tokens: float
    first_token_seconds: float  # the median
    prompt_rate: float  # all prompt tokens, over the time until every client has a first token
    stream_rate: float  # one client's tokens a second after its first; the median
    total_rate: float  # all output tokens, over the whole time
    longest_gap_seconds: float


@dataclass(frozen=True)
class _Timing:
    arrivals: list[float]  # seconds from the request to each chunk of output
    prompt_tokens: int
    output_tokens: int


class Target:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """`url` may end in its version, such as `/v3`; otherwise `/v1` is added."""
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._url = url if url.endswith(("/v1", "/v3")) else f"{url}/v1"
        self._model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._template_tokens: int | None = None

    def measure(self, workload: Workload) -> Result:
        try:
            return asyncio.run(self._measure(workload))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"{self._url} can't be timed: {error or 'it stopped answering'}.") from error
        except (ValueError, LookupError) as error:
            raise BenchError(f"{self._url} lists no model, or doesn't answer as OpenAI's API does.") from error

    async def _measure(self, workload: Workload) -> Result:
        timeout, unlimited = aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout, connector=unlimited) as session:
            if self._model is None:
                async with session.get(f"{self._url}/models", raise_for_status=True) as response:
                    self._model = (await response.json())["data"][0]["id"]
            if self._template_tokens is None:  # this also warms the server up
                self._template_tokens = (await self._request(session, 16, 4)).prompt_tokens - 16
            words = max(1, workload.prompt_tokens - self._template_tokens)
            requests = [self._request(session, words, workload.output_tokens) for _ in range(workload.clients)]
            return _summarise(await asyncio.gather(*requests))

    async def _request(self, session: aiohttp.ClientSession, words: int, output_tokens: int) -> _Timing:
        body = SAMPLING | {
            "model": self._model,
            "messages": [{"role": "user", "content": unique_prompt(words)}],
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        usage: dict[str, Any] | None = None
        started = time.perf_counter()
        async with session.post(f"{self._url}/chat/completions", json=body) as response:
            if not response.ok:
                raise BenchError(f"The server answered {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise BenchError(f"The server failed: {chunk['error']}")
                    usage = chunk.get("usage") or usage
                    if any(map(_has_output, chunk.get("choices") or [])):
                        arrivals.append(time.perf_counter() - started)
        if not (usage and arrivals):
            raise BenchError("The server streamed no output or no usage, so its tokens can't be counted.")
        return _Timing(arrivals, usage["prompt_tokens"], usage["completion_tokens"])


def _has_output(choice: dict[str, Any]) -> bool:
    """A chunk that only names the role may be sent before any work is done."""
    return bool(choice.get("finish_reason")) or any(text for key, text in choice["delta"].items() if key != "role")


def _summarise(timings: list[_Timing]) -> Result:
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    output_tokens = sum(timing.output_tokens for timing in timings)
    rates = [(t.output_tokens - 1) / span for t in timings if (span := t.arrivals[-1] - t.arrivals[0]) > 0]
    return Result(
        clients=len(timings),
        prompt_tokens=prompt_tokens / len(timings),
        output_tokens=output_tokens / len(timings),
        first_token_seconds=statistics.median(timing.arrivals[0] for timing in timings),
        prompt_rate=prompt_tokens / max(timing.arrivals[0] for timing in timings),
        stream_rate=statistics.median(rates or [0]),
        total_rate=output_tokens / max(timing.arrivals[-1] for timing in timings),
        longest_gap_seconds=max((b - a for timing in timings for a, b in pairwise(timing.arrivals)), default=0),
    )


def median_result(results: list[Result]) -> Result:
    return Result(*(statistics.median(column) for column in zip(*map(astuple, results), strict=True)))
