"""uvicorn as we run it, and the way that the server stops."""

import asyncio
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from duolane.server.protocols.dependencies import Context
from duolane.server.transport.budget import Budget
from duolane.server.transport.http import Connection
from duolane.server.transport.pace import CHECK_EVERY_S
from duolane.server.transport.periodic import repeating
from duolane.server.transport.status import stopping
from duolane.server.transport.tls import Tls
from duolane.server.transport.websocket import SocketConnection

BACKLOG = 4096
KEEP_ALIVE_S = 75  # longer than the usual load balancer's, so that it closes first
# After each system call, the event loop waits this long for a thread that runs Python.
SWITCH_S = 0.0005

log = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        front: ASGIApp,
        context: Context,
        budget: Budget,
        tls: Tls | None,
        drain_grpc: Callable[[float], Awaitable[None]] | None,
    ) -> None:
        self._context = context
        self._drain_grpc = drain_grpc
        settings = context.settings
        super().__init__(
            uvicorn.Config(
                front,
                http=cast(Any, partial(Connection, context)),
                ws=cast(Any, partial(SocketConnection, context, budget)),
                ws_max_size=settings.max_body_mib << 20,
                ws_per_message_deflate=False,  # frames are compressed already
                ssl_context_factory=(lambda *_: tls.context) if tls else None,
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="warning",  # below this, a WebSocket's headers would be logged
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_S,
            )
        )

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # the usual 1,024 would run out before --max-connections
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        sys.setswitchinterval(SWITCH_S)
        logging.getLogger("uvicorn.error").addFilter(_is_our_fault)
        with repeating(self._check_clients, CHECK_EVERY_S):
            await super().serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve on while load balancers notice. Then both ports close, and drain side by side."""
        settings = self._context.settings
        await _wait_until(
            lambda: signal.SIGINT in self._captured_signals, settings.shutdown_delay_s
        )
        timeout_s = settings.shutdown_timeout_s
        draining = [self._drain_grpc(timeout_s)] if self._drain_grpc else []
        drained = asyncio.gather(super().shutdown(sockets), *draining)
        await _wait_until(lambda: drained.done() or self.force_exit, timeout_s)
        if not drained.done():
            log.error("Some requests were not answered in time (--shutdown-timeout-s).")
        await self._give_up()
        drained.cancel()
        with suppress(asyncio.CancelledError):
            await drained

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again on the way out, before we have cleaned up.
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop, number)
        yield

    def _stop(self, number: signal.Signals) -> None:
        if not self._context.is_stopping:
            log.info("Stopping on %s, once the admitted requests are answered.", number.name)
        self._context.is_ready, self._context.is_stopping = False, True
        self.server_state.lame_duck = True  # from now on, each answer closes its connection
        for connection in self._connections():
            connection.retire(within=0)
        self.handle_exit(number, None)

    async def _give_up(self) -> None:
        for connection in self._connections():
            connection.refuse(stopping())
            connection.transport.abort()
        await asyncio.sleep(0)  # so that each request knows that its client is gone
        for task in (tasks := list(self.server_state.tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _check_clients(self) -> None:
        for connection in self._connections():
            connection.check_pace()

    def _connections(self) -> list[Connection | SocketConnection]:
        return cast(list[Connection | SocketConnection], list(self.server_state.connections))


async def _wait_until(is_over: Callable[[], bool], most_s: float) -> None:
    until_s = time.monotonic() + most_s
    while time.monotonic() < until_s and not is_over():
        await asyncio.sleep(0.02)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that breaks the protocol is told so, and must not be able to fill the log."""
    return not str(record.msg).startswith(("Invalid HTTP", "Invalid UTF-8", "Unsupported upgrade"))
