"""An inference request in the form that all protocols share, and the interfaces around it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from duolane.models.errors import DuolaneError
from duolane.models.processing.media import Media
from duolane.models.spec import Tensors
from duolane.server.auth.grant import Grant
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.inference.body_process import Read
from duolane.server.inference.preprocessing import ItemOutputs
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Record, Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.status import Reply

# Where a body is read: on the event loop, in a thread if it is only copied, or in a process.
Place: TypeAlias = Literal["here", "thread", "process"]


class Codec(Protocol):
    """A protocol's part in one request. Its methods are called in this order, and may raise."""

    def reader(self, call: "Call", body: bytes) -> tuple[Read, Place]:
        """How and where to read the body."""

    def sla(self, call: "Call", rest: Any) -> Sla:
        """The call's SLA. `rest` is the body's other fields, or None before it is read."""

    def encode(self, call: "Call", outputs: Tensors) -> Awaitable[None] | None:
        """Encode small outputs at once. For large ones, return the work that is left."""

    def reply(self, call: "Call", served: Served) -> Reply:
        """Build the reply. Must be quick: whether the deadline was met is already recorded."""


class Servable(Protocol):
    """What the door hands a decoded request to. It ends the request through the Responder."""

    def submit(self, call: "Call", inputs: Tensors | Media) -> None: ...


class Cancellable(Protocol):
    def cancel(self) -> object: ...


_LATER: Any = None


class Call(Struct, eq=False):
    record: Record
    wanted_version: str | None
    headers: Mapping[bytes, bytes]
    query: bytes
    codec: Codec
    hold: Hold  # which whoever made the call releases, once the answer is written
    on_end: Callable[[Reply | DuolaneError], None] | None  # None once it has ended

    # The door sets these before the codec or the servable needs them.
    grant: Grant = _LATER
    version: int = 0
    deployment: Deployment = _LATER
    sla: Sla = _LATER
    lease: Lease | None = None
    waking: asyncio.Task[DuolaneError | None] | None = None  # if its version is being loaded

    # A codec that `wants_items` finds each picture's or text's own outputs in `items`.
    wants_items: bool = False
    items: ItemOutputs | None = None
    work: Cancellable | None = None  # the task, or the place in the queue, that it waits for

    def end(self) -> None:
        self.on_end = self.work = None
        if self.lease:
            self.lease.release()

    def cancel(self) -> None:
        """Cancel the call, as when its client disconnects."""
        work = self.work
        self.end()
        if work:
            work.cancel()
