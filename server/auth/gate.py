"""The one check of a caller: its key or, on a server without keys, that it is no web page."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from functools import lru_cache
from time import monotonic_ns

from duolane.models.errors import Forbidden, SetupError
from duolane.server.auth.grant import Grant, Scope
from duolane.server.auth.keys import Keys
from duolane.server.config import Settings

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)
_PORT = re.compile(r":\d*$")
_CORS = b"access-control-allow-origin: %b\r\naccess-control-expose-headers: *\r\n"
# For an OPTIONS request from a page that is allowed. `*` would leave `authorization` out.
PREFLIGHT_HEADERS = (
    b"access-control-allow-methods: *\r\n"
    b"access-control-allow-headers: authorization, *\r\n"
    b"access-control-max-age: 600\r\n"
)

EVERYTHING = Grant()


class Origins:
    def __init__(self, hosts: str, origins: str, is_local: bool) -> None:
        """With `is_local`, an unknown Host with a dot is refused as DNS rebinding."""
        self._hosts = {"localhost", socket.gethostname().lower(), *map(_name, _listed(hosts))}
        self._is_local = is_local
        self._check = lru_cache(maxsize=64)(self._check_pair)  # remembers those that pass
        if bad := [origin for origin in _listed(origins) if not _ORIGIN.fullmatch(origin)]:
            raise SetupError(f"--allowed-origins has {bad[0]!r}. Expected https://HOST[:PORT].")
        self.allowed = frozenset(origin.encode() for origin in _listed(origins))

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        """Refuse a request from a foreign web page, judging by its Host and Origin."""
        self._check(headers.get(b"host", b"localhost"), headers.get(b"origin"))

    def _check_pair(self, host: bytes, origin: bytes | None) -> None:
        if origin in self.allowed:
            return
        # By DNS rebinding, a page makes its own name lead here, and so is of the same origin.
        # A name without a dot cannot be had from the public DNS, and proxies often send one.
        if (origin or (self._is_local and b"." in host)) and not self._is_our_host(host):
            raise Forbidden(
                f"This server has no keys, and does not answer to {host.decode('latin-1')!r:.100}. "
                "Use its address, or set --allowed-hosts or --api-keys."
            )
        if origin and origin.partition(b"://")[2].lower() != host.lower():
            raise Forbidden(
                f"This server has no keys, so a page from {origin.decode('latin-1')!r:.100} may "
                "not call it. To let it, set --allowed-origins."
            )

    def cors_headers(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Header lines for any answer, on a server that has --allowed-origins."""
        origin = headers.get(b"origin", b"")
        return b"vary: origin\r\n" + (_CORS % origin if origin in self.allowed else b"")

    def _is_our_host(self, host: bytes) -> bool:
        name = _name(host.decode("latin-1"))
        if name in self._hosts or "*" in self._hosts or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))  # an address cannot be rebound
        except ValueError:
            return False
        return True


def _listed(text: str) -> list[str]:
    return [entry.removesuffix("/") for entry in text.lower().replace(",", " ").split()]


def _name(host: str) -> str:
    return _PORT.sub("", host.lower()).removesuffix(".")


class Gate:
    def __init__(self, settings: Settings, is_loopback: bool) -> None:
        if settings.api_keys and settings.no_auth:
            raise SetupError("--api-keys and --no-auth contradict each other. Give one.")
        if not (is_loopback or settings.api_keys or settings.no_auth):
            raise SetupError(
                f"On {settings.host}, anyone who can reach this machine could upload and delete "
                "models. Give --api-keys FILE, or --no-auth if something else keeps them out."
            )
        self.keys = Keys(settings.api_keys) if settings.api_keys else None
        hosts = f"{settings.allowed_hosts},{settings.host}"
        is_local = settings.strict_hosts or not settings.no_auth
        self.origins = Origins(hosts, settings.allowed_origins, is_local)
        self._is_read_only = settings.read_only

    def identify(self, headers: Mapping[bytes, bytes]) -> Grant:
        if self.keys:  # a browser never sends a key by itself, so any page may try
            return self.keys.identify(headers)
        self.origins.check(headers)
        return EVERYTHING

    def admit(
        self,
        headers: Mapping[bytes, bytes],
        scope: Scope,
        model: str | None = None,
        changes: bool = False,
        spends: bool = True,
    ) -> Grant:
        """Authorize one request, and count it against its key's rate limit."""
        grant = self.identify(headers)
        if grant is not EVERYTHING:
            grant.require(scope, model)
        if changes and self._is_read_only:
            raise Forbidden("This server takes no changes (--read-only).")
        if spends and grant.rate:
            grant.rate.take(monotonic_ns())
        return grant
