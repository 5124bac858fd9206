"""The standard service grpc.health.v1, which Kubernetes and load balancers ask.

As in Triton, it tells whether the server is ready, whichever service is named.
"""

import asyncio

from duolane.server.protocols.dependencies import Context
from duolane.server.transport.budget import overloaded
from duolane.server.transport.http2.rpc import Rpc
from duolane.server.transport.status import stopping

SERVICE = "grpc.health.v1.Health"

_STATUS = {True: b"\x08\x01", False: b"\x08\x02"}  # SERVING and NOT_SERVING, in the first field


class Health:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._was_ready = context.is_ready
        self._has_ended = False
        self._changed = asyncio.Event()
        self._watchers = 0

    async def check(self, rpc: Rpc) -> None:
        with rpc.hold() as hold:
            await rpc.write([_STATUS[self._context.is_ready]], hold, is_last=True)

    async def watch(self, rpc: Rpc) -> None:
        """The status now, and again at each change."""
        if self._watchers >= (most := self._context.settings.max_connections):  # it needs no key
            raise overloaded(f"There are {most} watchers already (--max-connections).")
        self._watchers += 1
        told = None
        try:
            while True:
                self.follow()
                if told != self._was_ready:
                    told = self._was_ready
                    with rpc.hold() as hold:
                        await rpc.write([_STATUS[told]], hold)
                elif self._has_ended:
                    raise stopping()
                else:
                    await self._changed.wait()
        finally:
            self._watchers -= 1

    def follow(self) -> None:
        if self._context.is_ready != self._was_ready:
            self._was_ready = self._context.is_ready
            self._wake()

    def end(self) -> None:
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
