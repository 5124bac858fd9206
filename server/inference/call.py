"""An inference request in the form that all protocols share, and how it is answered or failed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from operator import attrgetter
from time import monotonic_ns
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from duolane.models.errors import DuolaneError, NotReady
from duolane.models.processing.media import NO_OPTIONS, Media, Options
from duolane.models.spec import Tensors
from duolane.server.auth.grant import Grant
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.body_process import Inputs, Parse, Read
from duolane.server.inference.preprocessing import ItemOutputs
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Record, Served, note_answers
from duolane.server.telemetry.recorder import Recorder
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.status import Reply, for_the_caller

# Where a body is read: on the event loop, in a thread if it is only copied, or in a process.
Place: TypeAlias = Literal["here", "thread", "process"]

_RECORD = attrgetter("record")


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


class RoutingCodec(Codec, Protocol):
    """For a protocol whose body names the model. These come first, and `reader` gets no body."""

    def parser(self, body: bytes) -> tuple[Parse, Place]:
        """How and where to parse the body."""

    def route(self, rest: Any, inputs: Inputs) -> tuple[str, str | None]:
        """Keep what was parsed for `reader`, and give the model and the version that it names."""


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
    options: Options = NO_OPTIONS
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


class Responder:
    def __init__(self, recorder: Recorder, errors: Counter[str]) -> None:
        self._recorder = recorder
        self._errors = errors

    def answer(self, calls: Sequence[Call], outputs: Sequence[Tensors], run: Completion) -> None:
        """Encode, send and record the answers of calls that ran together."""
        encoded = []
        for call, own in zip(calls, outputs):  # noqa: B905  (`strict` would slow every request)
            if call.on_end:
                try:
                    if encoding := call.codec.encode(call, own):
                        self.continue_in_task(call, self._answer_later(call, encoding, run))
                    else:
                        encoded.append(call)
                except Exception as error:
                    self.fail(call, error)
        if encoded:
            self._send(encoded, run)

    def fail(self, call: Call, problem: Exception) -> None:
        if on_end := call.on_end:
            call.end()
            call.hold.release()
            record = call.record
            record.error = for_the_caller(problem, self._errors, record.id)
            record.ended_ns = monotonic_ns()
            self._recorder.failed(record)
            on_end(record.error)

    def continue_in_task(self, call: Call, step: Coroutine[Any, Any, None]) -> None:
        """For a step that has to wait. If it raises, the call fails."""
        call.work = task = asyncio.create_task(step)
        task.add_done_callback(partial(self._check, call))

    def _check(self, call: Call, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.fail(call, NotReady("The version was unloaded, or the server is stopping."))
        elif isinstance(error := task.exception(), Exception):
            self.fail(call, error)

    async def _answer_later(self, call: Call, encoding: Awaitable[None], run: Completion) -> None:
        await encoding
        self._send([call], run)

    def _send(self, calls: list[Call], run: Completion) -> None:
        """Build all replies before sending any: code runs slowly right after a system call."""
        now_ns, records, replies = monotonic_ns(), list(map(_RECORD, calls)), []
        for call, served in zip(calls, note_answers(records, run, now_ns)):  # noqa: B905
            try:
                reply = call.codec.reply(call, served)
                if reply.more or call.hold.body_bytes or len(reply.body) > SMALL_BYTES:
                    call.hold.keep_answer(reply.size_bytes)
            except Exception as error:
                self.fail(call, error)
                records.remove(call.record)
            else:
                replies.append((call.on_end, reply))
                call.end()
        self._recorder.log_answers(records, run.request.allowed_ns > 0)
        for on_end, reply in replies:
            if on_end:
                on_end(reply)
        if records:
            size_bytes = run.request.size_bytes // len(run.request.callers)
            calls[0].deployment.handling.answering.note(size_bytes, now_ns - run.ended_ns, now_ns)
            self._recorder.answered(records)
