"""Keeping web pages away from a server without keys, which trusts whoever can reach it."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from functools import lru_cache

from duolane.models.errors import Forbidden, SetupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)
_PORT = re.compile(r":\d*$")
_CORS = b"access-control-allow-origin: %b\r\naccess-control-expose-headers: *\r\n"
# For an OPTIONS request from a page that is allowed. `*` would leave `authorization` out.
PREFLIGHT_HEADERS = (
    b"access-control-allow-methods: *\r\n"
    b"access-control-allow-headers: authorization, *\r\n"
    b"access-control-max-age: 600\r\n"
)


class Origins:
    def __init__(self, hosts: str, origins: str, is_local: bool) -> None:
        """`is_local` says that no caller but a misled browser would use an unknown name."""
        self._hosts = {"localhost", socket.gethostname().lower(), *map(_name, _listed(hosts))}
        self._is_local = is_local
        self._check = lru_cache(maxsize=64)(self._check_pair)  # remembers those that pass
        if bad := [origin for origin in _listed(origins) if not _ORIGIN.fullmatch(origin)]:
            raise SetupError(f"--allowed-origins has {bad[0]!r}. Expected https://HOST[:PORT].")
        self.allowed = frozenset(origin.encode() for origin in _listed(origins))

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        """Browsers name the page in Origin whenever it could change or read something here."""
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
