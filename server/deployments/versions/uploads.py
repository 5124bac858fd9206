"""Uploads that load in the background. Each becomes a version only if it loads."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Literal, TypeAlias

from duolane.models.errors import Conflict, DuolaneError, NotFound, Overloaded
from duolane.server.background import Background
from duolane.server.deployments.loader import OnProgress
from duolane.server.deployments.versions.states import QUEUED, STORING, VersionEntry

UploadState: TypeAlias = Literal["loading", "ready", "failed", "cancelled"]
# Loads and stores a version. Gives it, and whether it is new.
AddVersion: TypeAlias = Callable[[OnProgress], Coroutine[Any, Any, tuple[VersionEntry, bool]]]

MOST_LOADING = 16  # each holds its files on disk, and needs no open connection
RETRY_MS = 5000
KEPT_ENDED = 50
KEPT_S = 600

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class UploadJob:
    name: str
    activate: bool
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    state: UploadState = "loading"
    progress: str = QUEUED
    version: int | None = None
    is_new: bool | None = None
    failure: DuolaneError | None = None
    ended_s: float | None = None
    work: asyncio.Task[tuple[VersionEntry, bool]] | None = None  # until it ends
    task: asyncio.Task[None] = field(init=False)  # the work, then the cleaning up


class Uploads:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._jobs: dict[str, UploadJob] = {}

    def check_room(self) -> None:
        if sum(job.state == "loading" for job in self._jobs.values()) >= MOST_LOADING:
            raise Overloaded(
                f"{MOST_LOADING} uploads are loading already. Retry when one has ended.",
                predicted_ms=RETRY_MS,
                retry_after_ms=RETRY_MS,
            )

    def start(self, name: str, activate: bool, add: AddVersion, files: AsyncExitStack) -> UploadJob:
        """Takes over `files`, and closes them when the job ends."""
        self._forget_old()
        self.check_room()
        job = UploadJob(name, activate)

        def report(step: str) -> None:
            job.progress = step

        job.work = asyncio.create_task(add(report))
        job.task = self._background.start(_follow(job, job.work, files.pop_all()))
        self._jobs[job.id] = job
        return job

    def all(self) -> list[UploadJob]:
        """The oldest first."""
        self._forget_old()
        return list(self._jobs.values())

    def find(self, name: str, id: str) -> UploadJob:
        self._forget_old()
        if (job := self._jobs.get(id)) is None or job.name != name:
            raise NotFound(
                f"{name!r:.150} has no upload {id!r:.40} here. Only the replica that got an upload "
                f"knows it, until it restarts or {KEPT_S // 60} minutes after the upload ends."
            )
        return job

    async def cancel(self, job: UploadJob) -> None:
        """Returns once nothing is left of it. Raises Conflict if it became a version first."""
        # Storing is never interrupted, and nor is the cleaning up after an earlier cancel.
        if job.work and job.progress != STORING and not job.work.cancelling():
            job.work.cancel()
        await asyncio.wait([job.task])
        if job.state == "ready":
            raise Conflict(
                f"It is too late to cancel: the upload is version {job.version} of {job.name!r}."
            )

    def forget(self, job: UploadJob) -> None:
        if job.state == "loading":
            raise Conflict("The upload is still loading. Wait for it, or cancel it.")
        del self._jobs[job.id]

    def _forget_old(self) -> None:
        ended = sorted((job.ended_s, id) for id, job in self._jobs.items() if job.ended_s)
        for newer, (ended_s, id) in enumerate(reversed(ended)):
            if newer >= KEPT_ENDED or monotonic() - ended_s > KEPT_S:
                del self._jobs[id]


async def _follow(
    job: UploadJob, work: Awaitable[tuple[VersionEntry, bool]], files: AsyncExitStack
) -> None:
    """Wait for the work, and tell how it ended only once its files are gone."""
    state: UploadState = "failed"
    async with files:
        try:
            entry, job.is_new = await work
            state, job.version = "ready", entry.version.number
        except asyncio.CancelledError:  # by a caller, or because the server is stopping
            state = "cancelled"
        except DuolaneError as error:
            log.warning("An upload of %s failed: %s", job.name, error)
            job.failure = type(error)(str(error), **error.details)  # without its traceback
        except Exception:
            log.exception("An upload of %s failed unexpectedly.", job.name)
            job.failure = DuolaneError("The upload failed. The server's log says why.")
    job.state, job.ended_s, job.work = state, monotonic(), None
