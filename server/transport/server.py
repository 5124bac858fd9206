"""The HTTP and gRPC ports: bound, served, and drained on a signal."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from duolane.models.errors import SetupError
from duolane.server.auth.gate import Gate
from duolane.server.background import Background
from duolane.server.config import Settings
from duolane.server.telemetry.readiness import Readiness
from duolane.server.transport.buffers import in_slices
from duolane.server.transport.port import CHECK_EVERY_S, PortState
from duolane.server.transport.tls import Tls

BACKLOG = 4096
# After each system call, the event loop waits this long for a thread that runs Python.
SWITCH_S = 0.0005

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Endpoint:
    port: PortState
    connect: Callable[[], asyncio.Protocol]  # makes the object for one connection


class Listeners:
    """Binds at once, so that a port in use is reported before anything slow is started."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host = _resolve(settings.host)
        is_loopback = ipaddress.ip_address(self._host).is_loopback
        self.gate, self._tls = Gate(settings, is_loopback), Tls.of(settings)
        if self.gate.keys and not (is_loopback or self._tls):
            log.warning("Without --tls-cert, keys reach this server in the clear.")
        self._grpc_socket = None
        if settings.grpc_port:
            self._grpc_socket = _listen(self._host, settings.grpc_port, "--grpc-port (0 is off)")
        self._socket = _listen(self._host, settings.port, "--port")
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        address = _address(local, self._socket.getsockname()[1])
        self.url = f"{'https' if self._tls else 'http'}://{address}"
        self._signals: list[signal.Signals] = []

    async def listen(self, http: Endpoint, grpc: Endpoint) -> None:
        settings, loop, readiness = self._settings, asyncio.get_running_loop(), http.port.readiness
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # the usual 1,024 would run out before --max-connections
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        sys.setswitchinterval(SWITCH_S)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._on_signal, number, readiness)

        self._servers = [await self._accept(self._socket, http, is_http2=False)]
        kept_in = settings.store or settings.data_dir
        log.info("Listening on %s. Models are kept in %s.", self.url, kept_in)
        if self._grpc_socket:
            self._servers.append(await self._accept(self._grpc_socket, grpc, is_http2=True))
            log.info("Listening for gRPC on %s.", _address(self._host, settings.grpc_port))
        self._ports = http.port, grpc.port

    async def serve(self, readiness: Readiness) -> None:
        """Serve until SIGINT or SIGTERM, then drain the admitted requests."""
        settings, ports, checks = self._settings, self._ports, Background()
        checks.repeat(lambda: _check_paces(ports), CHECK_EVERY_S)
        checks.repeat(self._follow_files)
        try:
            while not readiness.is_stopping:
                await readiness.next_change()
            # Keep serving while load balancers notice. Ctrl-C skips this; a second, the drain.
            await _wait_until(lambda: signal.SIGINT in self._signals, settings.shutdown_delay_s)
            for server in self._servers:
                server.close()
            readiness.set_closed()
            await self._drain(ports)
        finally:
            for port in ports:
                for connection in list(port.connections):
                    connection.abort()
                await asyncio.sleep(0)  # so that each request learns that its client is gone
                await port.tasks.stop()
            await checks.stop()

    def close(self) -> None:
        self._socket.close()
        if self._grpc_socket:
            self._grpc_socket.close()

    async def _accept(
        self, bound: socket.socket, endpoint: Endpoint, is_http2: bool
    ) -> asyncio.Server:
        tls = self._tls
        return await asyncio.get_running_loop().create_server(
            endpoint.connect,
            sock=bound,
            backlog=BACKLOG,
            ssl=(tls.http2_context if is_http2 else tls.context) if tls else None,
            ssl_handshake_timeout=self._settings.client_timeout_s if tls else None,
        )

    async def _drain(self, ports: Sequence[PortState]) -> None:
        def is_drained() -> bool:
            return not any(port.connections or port.tasks for port in ports)

        for port in ports:
            for connection in list(port.connections):
                connection.shutdown()
        timeout_s = self._settings.shutdown_timeout_s
        await _wait_until(lambda: is_drained() or signal.SIGINT in self._signals[1:], timeout_s)
        if not is_drained():
            log.error("Some requests were not answered in time (--shutdown-timeout-s).")

    def _on_signal(self, number: signal.Signals, readiness: Readiness) -> None:
        if not self._signals:
            log.info("Stopping on %s, once the admitted requests are answered.", number.name)
        self._signals.append(number)
        readiness.set_stopping()

    async def _follow_files(self) -> None:
        for followed in (self.gate.keys, self._tls):
            if followed:
                await asyncio.to_thread(followed.refresh)


async def _check_paces(ports: Sequence[PortState]) -> None:
    for port in ports:
        async for connection in in_slices(list(port.connections)):
            if connection in port.connections:
                connection.check_pace()


async def _wait_until(is_over: Callable[[], bool], most_s: float) -> None:
    until_s = monotonic() + most_s
    while monotonic() < until_s and not is_over():
        await asyncio.sleep(0.02)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _resolve(host: str) -> str:
    """Resolve the host once, so that the address that is checked is the one that is bound."""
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
