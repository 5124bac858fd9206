"""The certificate that both ports present."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn, Self

from duolane.models.errors import SetupError
from duolane.server.config import Settings

HTTP1, HTTP2 = "http/1.1", "h2"

log = logging.getLogger(__name__)


class Tls:
    """Reloads the certificate when its files change, so that a renewal needs no restart."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain.expanduser(), key.expanduser()
        self._tried = self._read()
        self._newest = self._load_all()
        self.context, self.http2_context = self._follower(HTTP1), self._follower(HTTP2)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        if settings.tls_cert and settings.tls_key:
            return cls(settings.tls_cert, settings.tls_key)
        if settings.tls_cert or settings.tls_key:
            raise SetupError("TLS needs both --tls-cert and --tls-key.")
        return None

    def refresh(self) -> None:
        try:
            pem = self._read()
        except SetupError:
            return  # a renewal may remove the files before it writes them
        if pem != self._tried:
            self._tried = pem
            try:
                self._newest = self._load_all()
                log.info("Read a new certificate from %s.", self._chain)
            except SetupError as error:
                log.error("%s The earlier certificate stays in use.", error)

    def _follower(self, protocol: str) -> ssl.SSLContext:
        def use_newest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self._newest[protocol]

        context = self._load(protocol)
        context.sni_callback = use_newest  # called with or without a server name
        return context

    def _read(self) -> tuple[bytes, bytes]:
        return _read_pem(self._key, "--tls-key"), _read_pem(self._chain, "--tls-cert")

    def _load_all(self) -> dict[str, ssl.SSLContext]:
        return {protocol: self._load(protocol) for protocol in (HTTP1, HTTP2)}

    def _load(self, protocol: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols([protocol])
        try:
            context.load_cert_chain(self._chain, self._key, password=_refuse_to_ask)
        except OSError as error:
            raise SetupError(
                f"--tls-cert {self._chain} and --tls-key {self._key} are not a PEM certificate and "
                f"its key ({getattr(error, 'reason', None) or 'one of them is not PEM'})."
            ) from error
        return context


def _read_pem(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # Not named: the value may be a private key, given in place of its file.
        raise SetupError(f"The {flag} file cannot be read: {error.strerror}.") from None


def _refuse_to_ask() -> NoReturn:
    raise SetupError("--tls-key has a passphrase. Remove it with `openssl pkey`.")
