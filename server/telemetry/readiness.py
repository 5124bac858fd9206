"""Whether the server takes traffic: what health probes are told."""

import asyncio
import logging

log = logging.getLogger(__name__)


class Readiness:
    def __init__(self) -> None:
        self._is_warm = False
        self.problem: str | None = None  # why a GPU that the server was given cannot be used
        self.is_stopping = False  # since the signal. It serves on while load balancers notice
        self.is_closed = False  # it no longer listens
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self._is_warm and not (self.problem or self.is_stopping)

    def set_ready(self) -> None:
        """The models are warm."""
        self._is_warm = True
        self._report()

    def set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._report()

    def set_stopping(self) -> None:
        self.is_stopping = True
        self._announce()

    def set_closed(self) -> None:
        self.is_closed = True
        self._announce()

    async def next_change(self) -> None:
        await self._changed.wait()

    def _report(self) -> None:
        if self.is_ready:
            log.info("Ready.")
        elif self.problem and self._is_warm:
            log.error("Not ready. %s To serve without CUDA, pass --cuda none.", self.problem)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
