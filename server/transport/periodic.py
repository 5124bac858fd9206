"""Checks that must go on for as long as the server does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def repeating(check: Callable[[], Awaitable[None] | None], every_s: float) -> Iterator[None]:
    async def repeat() -> None:
        while True:
            await asyncio.sleep(every_s)
            try:
                if under_way := check():
                    await under_way
            except Exception:
                log.exception("A periodic check failed. It will be tried again.")

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
