"""The sending side of a connection, which its calls share."""

import asyncio
from typing import Any

from duolane.server.transport.http2.frames import FIRST_WINDOW_BYTES, LARGEST, Code, Violation
from duolane.server.transport.port import BUFFER_BYTES, PortState

WINDOW_BYTES = 4 << 20  # how far a client may be ahead of a call's handler


class Sender:
    def __init__(self, transport: asyncio.Transport, port: PortState) -> None:
        self._transport = transport
        self.port = port
        self.address: str = (transport.get_extra_info("peername") or [""])[0]
        self.calls: dict[int, Any] = {}  # by the numbers of their streams
        self.window_bytes = FIRST_WINDOW_BYTES
        self.is_full = False  # the transport has all that it should hold
        self._has_room = asyncio.Event()
        self._turn = asyncio.Lock()
        self._pace = port.new_pace()

    def write(self, frames: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(frames)

    async def wait_for_room(self) -> None:
        """Calls take turns, and only the first in line is woken."""
        async with self._turn:
            while self.is_full or self.window_bytes <= 0:
                self._has_room.clear()
                await self._has_room.wait()

    def widen(self, more_bytes: int) -> None:
        self.window_bytes = widened(self.window_bytes, more_bytes)
        self._has_room.set()

    def emptied(self) -> None:
        self.is_full = False
        self._pace.moved_bytes += BUFFER_BYTES
        self._has_room.set()

    def is_stuck(self) -> bool:
        """Whether the client reads too slowly. Called every CHECK_EVERY_S."""
        if self.is_full or self._transport.is_closing():
            return self._pace.is_too_slow(self._transport.get_write_buffer_size())
        self._pace.restart()
        return False


def widened(window_bytes: int, more_bytes: int) -> int:
    if window_bytes + more_bytes > LARGEST:
        raise Violation("A window is over 2 GiB.", Code.FLOW_CONTROL_ERROR)
    return window_bytes + more_bytes
