"""Whether the server takes traffic: what health probes are told."""

import asyncio


class Readiness:
    def __init__(self) -> None:
        self.is_ready = False
        self.is_stopping = False  # since the signal. It serves on while load balancers notice
        self.is_closed = False  # it no longer listens
        self._changed = asyncio.Event()

    def set_ready(self) -> None:
        self.is_ready = not self.is_stopping
        self._announce()

    def set_stopping(self) -> None:
        self.is_ready, self.is_stopping = False, True
        self._announce()

    def set_closed(self) -> None:
        self.is_closed = True
        self._announce()

    async def next_change(self) -> None:
        await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
