"""The one door for inference, whatever the protocol: authorise, budget, lease, decode, submit.

The steps are plain calls. One that has to wait goes on in a task.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic_ns
from typing import Any, cast

from duolane.models.errors import DuolaneError, NotReady
from duolane.server.auth.gate import Gate
from duolane.server.auth.grant import Scope
from duolane.server.deployments.pipelines.pipeline import Pipeline, StepAsleep
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.deployments.versions.states import DORMANT, VersionEntry
from duolane.server.inference.body_process import Inputs, Read
from duolane.server.inference.body_reader import BodyReader
from duolane.server.inference.call import Call, Codec, Place, Responder, RoutingCodec, Servable
from duolane.server.inference.generation import GenerationServable
from duolane.server.inference.prompt import Prompt
from duolane.server.telemetry.record import Record
from duolane.server.transport.budget import Budget, Hold
from duolane.server.transport.status import Reply

Receive = Callable[[], Awaitable[bytes]]  # gets a body, once its caller is admitted
Body = bytes | Receive

SCOPE: Scope = "infer"  # that inference needs, on every protocol


class Door:
    def __init__(
        self,
        gate: Gate,
        budget: Budget,
        index: VersionIndex,
        reconciler: Reconciler,
        reader: BodyReader,
        servable: Servable,
        pipelines: Servable,
        generating: GenerationServable,
        responder: Responder,
    ) -> None:
        self._gate = gate
        self._budget = budget
        self._index = index
        self._reconciler = reconciler
        self._reader = reader
        self._servable = servable
        self._pipelines = pipelines
        self._generating = generating
        self._responder = responder

    def serve(self, call: Call, body: Body) -> None:
        """Never raises: an error goes to the call's `on_end`, as an answer does."""
        hold, model = call.hold, call.record.model
        try:
            call.grant = self._gate.admit(call.headers, SCOPE, model)
            hold.caller, hold.model = call.grant.key_id or hold.caller, model
            if self._budget.unread:
                self._budget.check_room_to_answer(hold.caller, model)
            if isinstance(body, bytes):
                self._find_version(call, body)
            else:
                self._responder.continue_in_task(call, self._receive(call, body))
        except Exception as error:
            self._responder.fail(call, error)

    def serve_by_body(self, call: Call, codec: RoutingCodec, receive: Receive) -> None:
        """As `serve`, for a call whose model is named in its body. A stranger's is not read."""
        try:
            call.grant = self._gate.admit(call.headers, SCOPE)
            call.hold.caller = call.grant.key_id or call.hold.caller
            self._responder.continue_in_task(call, self._route(call, codec, receive))
        except Exception as error:
            self._responder.fail(call, error)

    async def ask(
        self,
        record: Record,
        version: str | None,
        headers: Mapping[bytes, bytes],
        codec: Codec,
        hold: Hold,
        body: Body,
    ) -> Reply | DuolaneError:
        """As `serve`, for a coroutine. Cancelling it cancels the call."""
        ended: asyncio.Future[Reply | DuolaneError] = asyncio.get_running_loop().create_future()
        call = Call(record, version, headers, b"", codec, hold, partial(_settle, ended))
        self.serve(call, body)
        del body
        try:
            return await ended
        finally:
            call.cancel()

    async def _receive(self, call: Call, receive: Receive) -> None:
        self._find_version(call, await receive())

    async def _route(self, call: Call, codec: RoutingCodec, receive: Receive) -> None:
        body = await receive()
        call.record.received_ns = monotonic_ns()
        parsed = await self._reader.read(call, *codec.parser(body), body)
        model, call.wanted_version = codec.route(*parsed)
        call.grant.require(SCOPE, model)
        call.record.model = call.hold.model = model
        self._budget.check_room_to_answer(call.hold.caller, model)
        self._find_version(call, b"")

    def _find_version(self, call: Call, body: bytes) -> None:
        call.record.received_ns = call.record.received_ns or monotonic_ns()
        entry = self._index.draw(call.record.model, call.wanted_version)
        if entry.state is DORMANT:
            call.waking = self._reconciler.wake(entry)
            self._responder.continue_in_task(call, self._open(call, entry, body))
        else:
            self._lease(call, entry, body)

    async def _open(self, call: Call, entry: VersionEntry, body: bytes) -> None:
        await self._reconciler.open(entry)
        self._lease(call, entry, body)

    def _lease(self, call: Call, entry: VersionEntry, body: bytes) -> None:
        if (deployment := entry.deployment) is None:
            raise entry.not_ready()
        call.version = call.record.version = entry.version.number
        if deployment.own_model:
            call.deployment, call.lease = deployment, deployment.leases.take()
        else:
            try:
                call.deployment = bound = cast(Pipeline, deployment).bind()
            except StepAsleep as asleep:
                self._responder.continue_in_task(call, self._wake_step(call, entry, asleep, body))
                return
            call.lease = bound.lease()
        self._decode(call, body)

    async def _wake_step(
        self, call: Call, entry: VersionEntry, asleep: StepAsleep, body: bytes
    ) -> None:
        if failure := await asyncio.shield(self._reconciler.wake(asleep.entry)):
            raise NotReady(f"{asleep} {failure}")
        self._lease(call, entry, body)

    def _decode(self, call: Call, body: bytes) -> None:
        read, place = call.codec.reader(call, body)
        if place == "here":
            rest, inputs = read(call.deployment.spec, body, limits := self._reader.limits)
            limits.check_inputs(inputs)
            self._submit(call, rest, inputs)
        else:
            self._responder.continue_in_task(call, self._decode_apart(call, read, place, body))

    async def _decode_apart(self, call: Call, read: Read, place: Place, body: bytes) -> None:
        parse = partial(read, call.deployment.spec)
        self._submit(call, *await self._reader.read(call, parse, place, body))

    def _submit(self, call: Call, rest: Any, inputs: Inputs) -> None:
        if isinstance(inputs, bytes):
            self._decode(call, inputs)
            return
        sla = call.codec.sla(call, rest)
        call.sla = call.grant.capped(sla) if sla.priority else sla
        call.record.deployment = call.deployment
        if isinstance(inputs, Prompt):
            self._generating.submit(call, inputs)
        elif call.deployment.own_model:
            self._servable.submit(call, inputs)
        else:
            self._pipelines.submit(call, inputs)


def _settle(ended: asyncio.Future[Reply | DuolaneError], result: Reply | DuolaneError) -> None:
    if not ended.done():
        ended.set_result(result)
