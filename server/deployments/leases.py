"""Leases: whoever holds one keeps a version, a plan or a model from being unloaded."""

import asyncio
from typing import Self

from msgspec import Struct


class Leases:
    """A reference count. The owner waits for it to reach zero before unloading."""

    __slots__ = ("_all_returned", "count")

    def __init__(self) -> None:
        self.count = 0
        self._all_returned: asyncio.Event | None = None

    def take(self, beside: "Lease | None" = None) -> "Lease":
        """A lease that is released together with the one `beside` it."""
        self.count += 1
        return Lease(self, beside)

    async def until_returned(self) -> None:
        while self.count:
            self._all_returned = self._all_returned or asyncio.Event()
            await self._all_returned.wait()

    def _wake_owner(self) -> None:
        if self._all_returned:
            self._all_returned.set()
            self._all_returned = None


class Lease(Struct, eq=False):
    _leases: Leases | None = None
    _beside: "Lease | None" = None

    def release(self, *_: object) -> None:
        """Release the lease. Further calls do nothing."""
        if leases := self._leases:
            self._leases = None
            leases.count -= 1
            if not leases.count:
                leases._wake_owner()
            if self._beside:
                self._beside.release()

    def __enter__(self) -> Self:
        return self

    __exit__ = release
