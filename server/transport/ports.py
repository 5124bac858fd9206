"""The HTTP and gRPC ports: bound, served, and drained on a signal."""

import asyncio
import ipaddress
import logging
import socket
from contextlib import AsyncExitStack, closing

from duolane.models.errors import SetupError
from duolane.server.auth.gate import Gate
from duolane.server.config import Settings
from duolane.server.control_plane import make_control_plane
from duolane.server.inference.body_reader import Intake
from duolane.server.protocols.dependencies import Context
from duolane.server.protocols.endpoints import Front
from duolane.server.transport.http2.server import GrpcServer
from duolane.server.transport.periodic import repeating
from duolane.server.transport.server import BACKLOG, HttpServer
from duolane.server.transport.tls import Tls

REFRESH_S = 1

log = logging.getLogger(__name__)


class Listeners:
    """Binds at once, so that a port in use is reported before anything slow is started."""

    def __init__(self, settings: Settings) -> None:
        self._host = _resolve(settings.host)
        is_loopback = ipaddress.ip_address(self._host).is_loopback
        self._gate, self._tls = Gate(settings, is_loopback), Tls.of(settings)
        if self._gate.keys and not (is_loopback or self._tls):
            log.warning("Without --tls-cert, keys reach this server in the clear.")
        self._grpc_socket = None
        if settings.grpc_port:
            self._grpc_socket = _listen(self._host, settings.grpc_port, "--grpc-port (0 is off)")
        self._socket = _listen(self._host, settings.port, "--port")
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        address = _address(local, self._socket.getsockname()[1])
        self.url = f"{'https' if self._tls else 'http'}://{address}"

    async def open(self, context: Context, stack: AsyncExitStack) -> None:
        settings, gate = context.settings, self._gate
        intake = stack.enter_context(closing(Intake(settings)))
        front = Front(context, gate, intake, make_control_plane(context, gate, intake))
        kept_in = settings.store or settings.data_dir
        log.info("Listening on %s. Models are kept in %s.", self.url, kept_in)
        grpc = None
        if self._grpc_socket:
            grpc = GrpcServer(context, gate, intake, self._tls, self._grpc_socket)
            await stack.enter_async_context(grpc)
            log.info("Listening for gRPC on %s.", _address(self._host, settings.grpc_port))
        self._http = HttpServer(
            front, context, intake.budget, self._tls, grpc.drain if grpc else None
        )

    async def serve(self) -> None:
        """Until SIGINT or SIGTERM, and then until admitted requests are answered."""
        with repeating(self._follow_files, REFRESH_S):
            await self._http.serve([self._socket])

    def close(self) -> None:
        self._socket.close()
        if self._grpc_socket:
            self._grpc_socket.close()

    async def _follow_files(self) -> None:
        for followed in (self._gate.keys, self._tls):
            if followed:
                await asyncio.to_thread(followed.refresh)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _resolve(host: str) -> str:
    """Once, so that the address that is judged is the one that is bound."""
    try:
        found = socket.getaddrinfo(host or None, 0, _family(host), flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot listen on {host}: {error}. Set --host.") from error
    return str(found[0][4][0])


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=_family(host), backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(
            f"Cannot listen on {host}:{port}: {cause}. Set --host or {flag}."
        ) from error


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
