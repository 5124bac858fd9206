"""The standard service grpc.health.v1, which Kubernetes and load balancers ask.

As in Triton, it tells whether the server is ready, whichever service is named.
"""

from duolane.server.transport.budget import overloaded
from duolane.server.transport.http2.rpc import Rpc
from duolane.server.transport.port import PortState
from duolane.server.transport.status import stopping

SERVICE = "grpc.health.v1.Health"

_STATUS = {True: b"\x08\x01", False: b"\x08\x02"}  # SERVING and NOT_SERVING, in the first field


class HealthService:
    def __init__(self, port: PortState) -> None:
        self._readiness = port.readiness
        self._most_watchers = port.settings.max_connections  # watching needs no key
        self._watchers = 0

    async def check(self, rpc: Rpc) -> None:
        with rpc.hold() as hold:
            await rpc.write([_STATUS[self._readiness.is_ready]], hold, is_last=True)

    async def watch(self, rpc: Rpc) -> None:
        """The status now, and again at each change."""
        if self._watchers >= self._most_watchers:
            raise overloaded(f"There are {self._watchers} watchers already (--max-connections).")
        self._watchers += 1
        readiness, told = self._readiness, None
        try:
            while True:
                if told != readiness.is_ready:
                    told = readiness.is_ready
                    with rpc.hold() as hold:
                        await rpc.write([_STATUS[told]], hold)
                elif readiness.is_closed:
                    raise stopping()
                else:
                    await readiness.next_change()
        finally:
            self._watchers -= 1
