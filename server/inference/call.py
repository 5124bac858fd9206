"""One request for inference, in the terms that all protocols share."""

import asyncio

from msgspec import Struct

from duolane.models.errors import DuolaneError
from duolane.models.registry.registry import Version
from duolane.server.deployments.deployment import Deployment
from duolane.server.scheduling.messages import Mode


class Sla(Struct, frozen=True):
    deadline_ms: float | None = None  # None takes the model's default, and 0 is no deadline
    mode: Mode | None = None
    run_late: bool = False
    priority: int = 0
    precision: str | None = None


class Call(Struct, frozen=True):
    """A request, as far as it is known when its last byte has come."""

    id: str
    arrived_ns: int
    received_ns: int
    version: Version
    deployment: Deployment
    traceparent: bytes | None = None
    caller: str = ""  # the id of its API key or, on a server without keys, its IP address
    waking: asyncio.Task[DuolaneError | None] | None = None  # if its version is being loaded
