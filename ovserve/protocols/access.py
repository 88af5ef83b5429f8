"""Who may call the server. REST and gRPC share these rules."""

import hmac
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ovserve.errors import ModelError
from ovserve.protocols.origins import Origins

# No public DNS server can point these at the server, which is what a rebinding attack needs.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


class UnauthenticatedError(Exception):
    pass


class ForbiddenError(Exception):
    pass


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    certificate: Path | None = None
    private_key: Path | None = None
    _origins: Origins = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_origins", Origins(self.origins))

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self.key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(text.encode(errors="replace"), self.key.encode()) for text in given):
            raise UnauthenticatedError("The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")

    def is_operator(self, peer: str | None, headers: Iterable[str] = ()) -> bool:
        """With a key, the caller has already shown it. A proxy on this machine doesn't make its clients local."""
        forwarded = any(name.lower().startswith(_PROXY_HEADERS) for name in headers)
        return self.key is not None or bool((address := _address(peer or "")) and address.is_loopback and not forwarded)

    def check_operator(self, peer: str | None, headers: Iterable[str] = ()) -> None:
        """For calls that change what is served."""
        if not self.is_operator(peer, headers):
            raise ForbiddenError("Only a client on this machine may do this, unless the server has an API key.")

    def check_host(self, header: str) -> None:
        try:
            host = (urlsplit(f"//{header}").hostname or "").rstrip(".")
        except ValueError:
            host = header
        named = "*" in self.hosts or host in (socket.gethostname().lower(), *map(str.lower, self.hosts))
        if not (named or _address(host) or "." not in host or host.endswith(_PRIVATE_SUFFIXES)):
            raise ForbiddenError(f"This server doesn't answer as '{host}'; add that name to --allowed-hosts.")

    def check_origin(self, origin: str) -> None:
        if origin in self._origins:
            return
        if origin == "null":
            raise ForbiddenError(
                "Any page can send the origin 'null', so it is refused; "
                "serve yours from an address, and add that to --allowed-origins."
            )
        raise ForbiddenError(
            f"{origin[:300]} may not call this server; start the server with --allowed-origins {origin[:300]}"
        )

    def tls(self) -> ssl.SSLContext | None:
        if not (self.certificate or self.private_key):
            return None
        if not (self.certificate and self.private_key):
            raise ModelError("TLS needs both --tls-cert and --tls-key.")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate, self.private_key, password="")
        except OSError as error:
            files = f"{self.certificate} and {self.private_key}"
            raise ModelError(
                f"{files} must be a certificate and its unencrypted key, in PEM ({error.strerror})."
            ) from error
        return context


def read_key(file: str | None, *variables: str) -> str | None:
    """The file's first line, or else the first variable that is set. An empty key must not open the server."""
    variable = next((name for name in variables if name in os.environ), None)
    if file is None and variable is None:
        return None
    text = os.environ[variable or ""] if file is None else Path(file).read_text(encoding="utf-8-sig", errors="replace")
    key = text.strip().partition("\n")[0].strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ModelError(f"{variable if file is None else file} must hold an API key of printable ASCII, in UTF-8.")
    return key


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
