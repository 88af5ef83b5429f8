"""The options that several commands share, and the types of their values."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from ovserve.common.config import EngineName, Pooling, parse_size
from ovserve.common.manifest import Task
from ovserve.converters.recipe import DEFAULT_PRECISION, precisions

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def add_precision(parser: argparse.ArgumentParser) -> None:
    help = f"how to quantise the weights (default: {DEFAULT_PRECISION})"
    parser.add_argument("--precision", type=str.lower, choices=precisions(), help=help)


def add_engine(parser: argparse.ArgumentParser) -> None:
    help = "genai runs any LLM on openvino-genai (default: only architectures that ovserve doesn't implement)"
    parser.add_argument("--engine", type=str.lower, choices=get_args(EngineName), help=help)


def add_task(parser: argparse.ArgumentParser) -> None:
    help = "what the model is for (default: what its files say)"
    parser.add_argument("--task", type=str.lower, choices=get_args(Task), help=help)


def add_pooling(parser: argparse.ArgumentParser) -> None:
    help = "how an embedding model pools its tokens (default: the model's own)"
    parser.add_argument("--pooling", type=str.lower, choices=get_args(Pooling), help=help)


def add_load_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="AUTO (the default), CPU, GPU, GPU.1 and so on")
    add(
        "--cache-limit",
        type=size,
        metavar="SIZE",
        help="memory for each model's KV cache and recurrent state (default: what memory allows)",
    )
    add("--max-sequences", type=within(1), metavar="N", help="replies generated at once (default: 64)")
    add("--prefix-cache", action=argparse.BooleanOptionalAction, help="reuse cached prompt prefixes (default: on)")
    add("--speculation", action=argparse.BooleanOptionalAction, help="use speculative decoding (default: on)")
    add("--image-pixels", type=within(1), metavar="N", help="scale larger images down to this (default: 2097152)")
    add_memory_options(parser)


def add_memory_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--context-length",
        type=within(1),
        metavar="N",
        help="tokens of prompt and reply; with several models, a ceiling (default: the model's, or what memory allows)",
    )
    add("--memory-limit", type=size, metavar="SIZE", help="total RAM, such as 12GiB (default: what is available)")
    add("--threads", type=within(1), metavar="N", help="CPU threads (default: one for each physical core)")


def add_listeners(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--rest-port", type=within(0, 65535), default=8000, metavar="PORT", help="(default: 8000)")
    add("--grpc-port", type=within(0, 65535), default=9000, metavar="PORT", help="(default: 9000)")
    add("--no-grpc", action="store_true", help="serve only REST")


def add_server_options(parser: argparse.ArgumentParser, *, follows_folders: bool = True) -> None:
    """Those that OVMS has too are also known by its spelling."""
    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key-file",
        "--api_key_file",
        metavar="FILE",
        help="holds the API key (default: $OVSERVE_API_KEY, or none)",
    )
    add("--tls-cert", type=Path, metavar="FILE", help="a certificate chain in PEM, for REST and gRPC")
    add("--tls-key", type=Path, metavar="FILE", help="the certificate's private key")
    add("--allowed-hosts", type=listed, default=(), metavar="NAME,...", help="public DNS names that clients use")
    add(
        "--allowed-origins",
        "--allowed_origins",
        type=listed,
        default=(),
        metavar="PATTERN,...",
        help="web pages that may call the server, such as https://*.example.com",
    )
    add("--media-hosts", "--allowed_media_domains", type=listed, metavar="HOST,...", help="allow image URLs on these")
    add("--media-folder", "--allowed_local_media_path", metavar="DIR", help="allow images' file: URLs in this folder")

    add = parser.add_argument_group("limits", "A TIME is in seconds, or is written like 15m or 2h.").add_argument
    add("--max-queue", type=within(0), metavar="N", help="sequences that may wait for a model (default: 512)")
    for flags, field, help in (
        (
            ["--idle-timeout", "--idle_unload_timeout_seconds"],
            "idle",
            "unload a model that is idle this long; 0 is never (default: 15m, for a model that was loaded on demand)",
        ),
        (
            ["--poll-interval", "--file_system_poll_wait_seconds"],
            "poll",
            "how often to look for new versions; 0 is never (default: 1)",
        ),
        (["--drain-timeout"], "drain", "how long requests have to finish after SIGTERM (default: 30)"),
    ):
        if follows_folders or field == "drain":
            add(*flags, dest=f"{field}_seconds", type=duration, metavar="TIME", help=help)
    add(
        "--hang-timeout",
        dest="hang_seconds",
        type=_long_duration,
        metavar="TIME",
        help="restart a worker if one step takes this long (default: 120)",
    )


def within(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text} is not from {lowest} to {highest}")
        return int(text)

    return integer


def size(text: str) -> int:
    try:
        if (count := parse_size(text)) < 1:
            raise ValueError(f"{text} is too small.")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return count


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smh]?)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"'{text}' is not a time; write it like 30, 15m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def version_policy(text: str) -> tuple[int | None, tuple[int, ...]]:
    """The fields of a `VersionPolicy`."""
    if not (match := re.fullmatch(r"all|(latest)(?::([1-9]\d*))?|specific:([1-9]\d*(?:,[1-9]\d*)*)", text.lower())):
        raise argparse.ArgumentTypeError(f"'{text}' is not all, latest, latest:2 or specific:1,3")
    return int(match[2] or 1) if match[1] else None, tuple(map(int, listed(match[3] or "")))


def _long_duration(text: str) -> float:
    if (seconds := duration(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than a second")
    return seconds
