"""The gRPC port. Its calls run on the event loop that HTTP uses."""

import asyncio
import socket
import time
from contextlib import ExitStack
from functools import partial
from typing import Self

from duolane.server.auth.gate import Gate
from duolane.server.inference.body_reader import Intake
from duolane.server.protocols.dependencies import Context
from duolane.server.protocols.oip.grpc.health import Health
from duolane.server.protocols.oip.grpc.service import Calls
from duolane.server.transport.http2.connection import Http2Connection
from duolane.server.transport.http2.link import Port
from duolane.server.transport.http2.metadata import refusal
from duolane.server.transport.pace import CHECK_EVERY_S
from duolane.server.transport.periodic import repeating
from duolane.server.transport.server import BACKLOG
from duolane.server.transport.slices import in_slices
from duolane.server.transport.status import stopping
from duolane.server.transport.tls import Tls

DRAIN_EVERY_S = 0.02


class GrpcServer:
    def __init__(
        self, context: Context, gate: Gate, intake: Intake, tls: Tls | None, bound: socket.socket
    ) -> None:
        self._health = Health(context)
        self._calls = Calls(context, gate, intake, self._health)
        self._port = Port(context.settings, intake.budget, context.metrics.api_errors)
        self._connections: set[Http2Connection] = set()
        self._tls = tls
        self._socket = bound
        self._stack = ExitStack()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.get_running_loop().create_server(
            partial(Http2Connection, self._port, self._connections, self._calls.serve),
            sock=self._socket,
            backlog=BACKLOG,
            ssl=self._tls.http2_context if self._tls else None,
            ssl_handshake_timeout=self._port.settings.client_timeout_s if self._tls else None,
        )
        self._stack.enter_context(repeating(self._check, CHECK_EVERY_S))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stack.close()
        self._server.close()
        for connection in list(self._connections):
            connection.abort(refusal(stopping()))
        await asyncio.sleep(0)  # so that each call gives up its place

    async def drain(self, grace_s: float) -> None:
        self._server.close()
        self._port.is_stopping = True
        self._health.end()
        for connection in list(self._connections):
            connection.shutdown()
        until_s = time.monotonic() + grace_s
        while self._connections and time.monotonic() < until_s:
            await asyncio.sleep(DRAIN_EVERY_S)
            for connection in list(self._connections):
                connection.check_leaving(DRAIN_EVERY_S)

    async def _check(self) -> None:
        self._health.follow()
        async for connection in in_slices(list(self._connections)):
            connection.check_pace()
