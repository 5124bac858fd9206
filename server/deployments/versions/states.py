"""The states of a version on this server, and the one table of moves between them."""

import asyncio
from collections.abc import Mapping
from enum import Enum
from typing import Literal, TypeAlias

from duolane.models.errors import DuolaneError, NotReady
from duolane.models.registry.routing import Routing
from duolane.models.registry.versions import Variant, Version
from duolane.server.background import Backoff
from duolane.server.deployments.loaded_model import Deployment


class State(Enum):
    RESTORING = "It took traffic before, and is being loaded again. No older version stands in."
    LOADING = "It is new, or was asked for again. An older version serves meanwhile."
    DORMANT = "It takes no traffic, and is loaded when a request names it."
    READY = "It is loaded, with its variants."
    FAILED = "Loading failed, or it was set aside. It may be tried again."
    UNLOADED = "A caller unloaded it. It stays stored."
    DELETED = "It is no longer in the store."


RESTORING, LOADING, DORMANT, READY, FAILED, UNLOADED, DELETED = State
Event: TypeAlias = Literal["queue", "sleep", "serve", "rebuild", "fail", "unload", "delete"]

# For each event: the states in which it may happen, and the state that follows.
TRANSITIONS: Mapping[Event, tuple[set[State], State]] = {
    "queue": ({FAILED, UNLOADED}, LOADING),
    "sleep": ({RESTORING, FAILED}, DORMANT),
    # From UNLOADED if another replica unloaded it while it loaded here. It is then unloaded again.
    "serve": ({RESTORING, LOADING, DORMANT, FAILED, UNLOADED}, READY),
    "rebuild": ({DORMANT, READY}, RESTORING),
    "fail": ({RESTORING, LOADING, DORMANT, READY, FAILED}, FAILED),
    "unload": (set(State) - {DELETED}, UNLOADED),
    "delete": (set(State) - {DELETED}, DELETED),
}

Status: TypeAlias = Literal["loading", "ready", "unloaded", "failed"]  # what callers are told
STATUS: Mapping[State, Status] = {
    RESTORING: "loading",
    LOADING: "loading",
    DORMANT: "ready",
    READY: "ready",
    FAILED: "failed",
    UNLOADED: "unloaded",
    DELETED: "unloaded",
}

QUEUED = "waiting for its turn"
NO_STORE = "waiting for the store"
STORING = "storing it"  # the last step of an upload or a variant, which cannot be cancelled
FIRST_RETRY_S, LONGEST_RETRY_S = 2, 600


class VersionEntry:
    """A stored version and its state here. Only the reconciler and the index move it.

    A method that takes its deployment away returns it, for the caller to unload.
    """

    def __init__(self, version: Version, state: State) -> None:
        self.version = version
        self.state = FAILED if version.fault else state
        # Set while READY. A DORMANT version may have a cold one, for its metadata.
        self.deployment: Deployment | None = None
        self.failure = version.fault
        self.progress = QUEUED
        self.is_staged = False
        self.is_unload_wanted = False  # by the routing. It serves until a successor is warm
        self.opening: asyncio.Task[None] | None = None
        self.waking: asyncio.Task[DuolaneError | None] | None = None
        self.failures = 0  # counts retries, so that a stale one can be skipped
        self.retry = Backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
        self.variants: dict[str, Variant] = {}  # those stored, by precision
        self.variants_tried: dict[str, Variant] = {}  # loaded, or failed
        self.variant_failures: dict[str, str] = {}

    @property
    def status(self) -> Status:
        return STATUS[self.state]

    @property
    def is_warm(self) -> bool:
        if self.state is not READY or self.deployment is None:
            return False
        return (model := self.deployment.own_model) is None or model.is_in_memory

    @property
    def answers(self) -> bool:
        """Whether it is ready, and so are its steps if it is a pipeline."""
        try:
            return self.status == "ready" and bool(not self.deployment or self.deployment.current())
        except NotReady:
            return False

    @property
    def label(self) -> str:
        return f"{self.version.name} version {self.version.number}"

    def not_ready(self) -> NotReady:
        why = {
            FAILED: f"failed to load: {self.failure}",
            UNLOADED: f"is unloaded. POST /models/{self.version.name}/load loads it.",
            DELETED: "has just been deleted.",
        }.get(self.state, "is still loading.")
        return NotReady(f"Version {self.version.number} of {self.version.name!r} {why}")

    def follow(self, routing: Routing) -> None:
        self.is_staged = self.version.staged and self.version.number not in routing.activated
        self.is_unload_wanted = self.version.number in routing.unloaded
        if self.is_unload_wanted and not self.deployment:
            self.unload()
        elif self.state is UNLOADED:
            self.queue()

    def queue(self) -> None:
        self._move("queue")
        self.is_unload_wanted, self.failure, self.progress = False, None, QUEUED

    def sleep(self) -> None:
        self._move("sleep")
        self.failure = None

    def serve(self, deployment: Deployment) -> None:
        self._move("serve")
        self.deployment, self.failure = deployment, None

    def rebuild(self) -> Deployment | None:
        self.progress = QUEUED
        return self._move("unload" if self.is_unload_wanted else "rebuild")

    def fail(self, reason: str) -> Deployment | None:
        self.failure = reason
        return self._move("unload" if self.is_unload_wanted else "fail")

    def unload(self) -> Deployment | None:
        return self._move("unload")

    def delete(self) -> Deployment | None:
        return self._move("delete")

    def _move(self, event: Event) -> Deployment | None:
        sources, following = TRANSITIONS[event]
        assert self.state in sources, f"{self.label} cannot {event} while it is {self.state.name}"
        old, self.state, self.deployment = self.deployment, following, None
        return old
