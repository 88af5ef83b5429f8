"""CORS: which pages and apps may call the server, by the `Origin` that their browser engine sends."""

import re
from collections.abc import Iterable

from ovserve.errors import ModelError

# A page can't choose its scheme, and only an installed app has one of these. On Windows, Tauri uses a host instead.
DESKTOP_APPS = (
    "app://*",
    "tauri://*",
    "vscode-file://*",
    "vscode-webview://*",
    "http://tauri.localhost",
    "https://tauri.localhost",
)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.*-]*|\[[0-9a-f:.]+\])(?::(\d{1,5}|\*))?")
_USUAL_PORTS = {"http": 80, "https": 443}
_LETTER = "[a-z0-9_-]"


class Origins:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [re.compile(_translate(pattern)) for pattern in (*patterns, *DESKTOP_APPS)]

    def __contains__(self, origin: str) -> bool:
        return len(origin) < 300 and any(pattern.fullmatch(origin.lower()) for pattern in self._patterns)


def _translate(pattern: str) -> str:
    text = re.sub(r"(?<!/)/$", "", pattern.lower())
    if text in ("*", "null"):
        return ".*" if text == "*" else text
    if not (match := _ORIGIN.fullmatch(text)):
        raise _refusal(pattern, "an origin is SCHEME://HOST or SCHEME://HOST:PORT, in ASCII and with no path")
    scheme, host, port = match.groups()
    if scheme in _USUAL_PORTS and "" in host.removesuffix(".").split("."):
        raise _refusal(pattern, "it has no valid host")
    if port == "*" or (host == "*" and not port):
        ports = r"(:\d+)?"
    elif port and int(port) > 65535:
        raise _refusal(pattern, "there is no such port")
    else:  # a browser leaves out the usual port
        ports = f":{int(port)}" if port and int(port) != _USUAL_PORTS.get(scheme) else ""
    return f"{re.escape(scheme)}://{_translate_host(host, pattern)}{ports}"


def _translate_host(host: str, pattern: str) -> str:
    if host == "*":
        return r"([a-z0-9_.-]*|\[[0-9a-f:.]+\])"
    if re.fullmatch(r"\d+(\.(\d+|\*)){3}", host):
        return re.escape(host).replace(r"\*", r"\d+")
    labels = host.removeprefix("*.").split(".")
    # Anyone can register a name that `*example.com` or `example.*` would match.
    if "*" in "".join(labels[-2:]) or any(label.count("*") > 1 for label in labels):
        raise _refusal(pattern, "`*` may stand for a host, a port or a subdomain, as in https://*.example.com")
    subdomains = rf"({_LETTER}+\.)+" if host.startswith("*.") else ""
    return subdomains + re.escape(".".join(labels)).replace(r"\*", f"{_LETTER}*")


def _refusal(pattern: str, reason: str) -> ModelError:
    return ModelError(f"--allowed-origins can't take '{pattern}': {reason}.")
