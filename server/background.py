"""Small tools that every layer uses: background tasks, signals, and back-off."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, Generic, ParamSpec, TypeVar

from duolane.models.errors import BadConfig, BadInput, BadModel, BuildFailed, DuolaneError, TooLarge

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

FORGOTTEN_AFTER_S = 3600

# Each of these tries may take the builder's whole time limit.
MOST_FAILED_BUILDS = 3

log = logging.getLogger(__name__)


class Background:
    """Tasks that run until they end, or until their owner stops them all."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._end)
        return task

    def repeat(self, work: Callable[[], Awaitable[None]], pause_s: float = 1) -> None:
        """Run `work` again and again, with a pause after each time. An error is only logged."""

        async def run() -> None:
            while True:
                try:
                    await work()
                except Exception:
                    log.exception("Part of the server has failed, and begins again.")
                await asyncio.sleep(pause_s)

        self.start(run())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, DuolaneError):  # those are for whoever awaits it
            log.error("Part of the server has failed.", exc_info=error)


class Signal(Generic[Arguments]):
    """An event that lower layers announce, and higher ones subscribe to."""

    def __init__(self) -> None:
        self.listeners: tuple[Callable[Arguments, object], ...] = ()

    def connect(self, listener: Callable[Arguments, object]) -> None:
        if listener not in self.listeners:
            self.listeners += (listener,)

    def disconnect(self, listener: Callable[Arguments, object]) -> None:
        self.listeners = tuple(other for other in self.listeners if other != listener)

    def emit(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        for listener in self.listeners:
            listener(*arguments, **keywords)


class Backoff:
    """Waits that double, and start afresh after a long time without one."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._wait_s = self._over_s = 0.0
        self.waits = 0  # in a row

    @property
    def is_over(self) -> bool:
        return monotonic() >= self._over_s

    def begin(self) -> float:
        """Begin the next wait, and return its length in seconds."""
        is_fresh = not self.waits or monotonic() > self._over_s + FORGOTTEN_AFTER_S
        self.waits = 1 if is_fresh else self.waits + 1
        self._wait_s = self._first_s if is_fresh else min(2 * self._wait_s, self._longest_s)
        self._over_s = monotonic() + self._wait_s
        return self._wait_s


def is_temporary(error: DuolaneError) -> bool:
    """Whether the cause may be the machine's state, such as a full disk, and not the model."""
    is_the_models = isinstance(error, BadModel | BadConfig | BadInput | TooLarge)
    return isinstance(error, BuildFailed) or not is_the_models


def is_hopeless(error: DuolaneError, retry: Backoff) -> bool:
    return isinstance(error, BuildFailed) and retry.waits >= MOST_FAILED_BUILDS
