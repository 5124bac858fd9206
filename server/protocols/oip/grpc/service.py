"""The life of a gRPC call: its caller is checked, its messages are read, and each is answered."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from duolane.models.errors import BadInput, DuolaneError, TooLarge
from duolane.server.auth.gate import Gate
from duolane.server.inference.body_reader import QUICK_BYTES
from duolane.server.inference.door import Door
from duolane.server.protocols.oip.grpc import large
from duolane.server.protocols.oip.grpc.codec import GrpcCodec
from duolane.server.protocols.oip.grpc.control import (
    HEALTH_SERVICE,
    METHODS,
    GrpcControl,
    HealthService,
    model_of,
)
from duolane.server.protocols.oip.grpc.large import sized_field, text_in
from duolane.server.protocols.oip.grpc.messages import parse
from duolane.server.protocols.oip.grpc.schema import MESSAGES, SERVICE
from duolane.server.protocols.permissions import NOTHING
from duolane.server.telemetry.record import Record
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.http2 import metadata
from duolane.server.transport.http2.rpc import NoRoom, Rpc
from duolane.server.transport.port import PortState, request_id
from duolane.server.transport.status import GrpcStatus, Reply, for_the_caller

STREAM_WINDOW = 64  # requests of one stream that may be under way at once

Owed: TypeAlias = asyncio.Queue[tuple[Awaitable[list[Piece]], Hold] | None]

_INFER_RESPONSE = MESSAGES["StreamResponse"].DESCRIPTOR.fields_by_name["infer_response"].number


class GrpcService:
    def __init__(self, port: PortState, gate: Gate, door: Door, control: GrpcControl) -> None:
        self._errors = port.errors
        self._most_header_kib = port.settings.max_header_kib
        self._gate = gate
        self._door = door
        self._methods = control
        probes = HealthService(port)
        ours: dict[str, Callable[[Rpc], Awaitable[None]]] = {
            **{name: partial(self._control, name) for name in METHODS},
            "RepositoryModelLoad": self._load,
            "ModelInfer": self._infer,
            "ModelStreamInfer": self._stream,
        }
        self._handlers = {
            **{f"/{SERVICE.full_name}/{name}".encode(): each for name, each in ours.items()},
            f"/{HEALTH_SERVICE}/Check".encode(): probes.check,
            f"/{HEALTH_SERVICE}/Watch".encode(): probes.watch,
        }

    async def serve(self, rpc: Rpc) -> None:
        headers = rpc.headers
        rpc.id = request_id(headers)
        try:
            if rpc.header_bytes > (most_kib := self._most_header_kib) << 10:
                raise TooLarge(f"The metadata is over {most_kib} KiB (--max-header-kib).")
            # No web page can send this type unasked, so none can call a server without keys.
            if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                raise BadInput("This port speaks gRPC. HTTP is on the other (--port).")
            if timeout := headers.get(b"grpc-timeout"):
                rpc.deadline_ns = rpc.arrived_ns + metadata.timeout_ns(timeout)
            if handler := self._handlers.get(path := headers.get(b":path", b"")):
                await handler(rpc)
            else:
                problem = f"There is no method {path.decode(errors='replace')!r:.200}."
                rpc.finish(metadata.failure(GrpcStatus.UNIMPLEMENTED, problem))
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)  # a cycle would keep their messages
            raise
        except Exception as problem:
            rpc.finish(metadata.refusal(for_the_caller(problem, self._errors, rpc.id)))

    async def _control(self, name: str, rpc: Rpc) -> None:
        (answer, needs), method = METHODS[name], SERVICE.methods_by_name[name]
        grant, data = NOTHING, b""  # a stranger's message is never read: health's is empty
        if needs != "public":
            grant = self._gate.admit(rpc.headers, needs, changes=needs == "admin")
        with rpc.hold_for(grant) as hold:
            if needs != "public":
                data = await _only_message(rpc, hold)
            if len(data) > SMALL_BYTES:
                raise TooLarge(f"The message is over {SMALL_BYTES >> 10} KiB.")
            request = parse(method.input_type.name, data)
            grant.require(grant.scope, model_of(request))
            fields = await answer(self._methods, grant, request)
            message = MESSAGES[method.output_type.name](**fields).SerializeToString()
            await rpc.write([message], hold, is_last=True)

    async def _load(self, rpc: Rpc) -> None:
        grant = self._gate.admit(rpc.headers, "admin", changes=True)
        with rpc.hold_for(grant) as hold:
            request, parameters = await large.split_load(await _only_message(rpc, hold))
            grant.require("admin", name := model_of(request) or "")
            # Shielded, because a call is cancelled at its deadline, and a change must not stop.
            await asyncio.shield(self._methods.repository.load(name, parameters, grant))
            await rpc.write([], hold, is_last=True)

    async def _infer(self, rpc: Rpc) -> None:
        # Check the key before reading the message. The door checks it for the model later.
        with rpc.hold_for(self._gate.admit(rpc.headers, "infer", spends=False)) as hold:
            answer = await self._ask(
                rpc, await _only_message(rpc, hold), rpc.arrived_ns, rpc.id, hold
            )
            if isinstance(answer, DuolaneError):
                rpc.finish(metadata.refusal(answer))
            else:
                await rpc.write(answer.pieces, hold, is_last=True)

    async def _stream(self, rpc: Rpc) -> None:
        """Requests are scheduled as they come, so they can share batches. Answers keep order."""
        owed: Owed = asyncio.Queue(STREAM_WINDOW)
        holds: set[Hold] = set()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write(rpc, owed, holds))
                trailers = await self._read_stream(rpc, tasks, owed, holds)
                await owed.put(None)
        except* DuolaneError as problems:
            trailers = metadata.refusal(for_the_caller(problems.exceptions[0], self._errors))
        finally:
            for hold in holds:
                hold.release()
        rpc.finish(trailers)

    async def _read_stream(
        self, rpc: Rpc, tasks: asyncio.TaskGroup, owed: Owed, holds: set[Hold]
    ) -> bytes:
        """Read and submit a stream's requests. Returns the trailers to send after the answers."""
        check_key = partial(self._gate.admit, rpc.headers, "infer", spends=False)
        try:
            grant = check_key()
            while True:
                holds.add(hold := rpc.hold_for(grant))
                try:
                    if (data := await rpc.read(hold, may_idle=True)) is None:
                        return metadata.SUCCESS
                    check_key()  # it may have been revoked
                    answer = self._answer(rpc, data, rpc.message_ns, hold)
                    del data  # or an idle stream would keep its last one
                except NoRoom as error:
                    answer = self._refuse(error, error.start, hold)
                await owed.put((tasks.create_task(answer), hold))
                del answer
        except DuolaneError as error:
            return metadata.refusal(for_the_caller(error, self._errors))

    async def _answer(self, rpc: Rpc, data: bytes, arrived_ns: int, hold: Hold) -> list[Piece]:
        """In a stream, an error is an answer like any other, and the stream goes on."""
        try:
            answer = await self._ask(rpc, data, arrived_ns, request_id(rpc.headers), hold)
            if isinstance(answer, DuolaneError):
                return _refusal(answer, data)
            hold.keep_answer(answer.size_bytes)
        except Exception as problem:
            return await self._refuse(problem, data, hold)
        return sized_field(_INFER_RESPONSE, answer.pieces)

    async def _refuse(self, problem: Exception, start: bytes, hold: Hold) -> list[Piece]:
        hold.release()
        return _refusal(for_the_caller(problem, self._errors), start)

    async def _ask(
        self, rpc: Rpc, data: bytes, arrived_ns: int, id: str, hold: Hold
    ) -> Reply | DuolaneError:
        split = await large.split_inference(data) if len(data) > QUICK_BYTES else None
        outline = split.outline if split else parse("InferOutline", data)
        record = Record(id, outline.model_name, arrived_ns, rpc.headers.get(b"traceparent"))
        remaining_ns = rpc.deadline_ns - arrived_ns if rpc.deadline_ns else None
        codec, version = GrpcCodec(outline.id or id, split, remaining_ns), outline.model_version
        return await self._door.ask(record, version or None, rpc.headers, codec, hold, data)


def _refusal(error: DuolaneError, start: bytes) -> list[Piece]:
    """The error response to a stream's message, of which `start` is the first bytes."""
    response = {"id": text_in(start, large.ID)}
    refusal = MESSAGES["StreamResponse"](error_message=str(error), infer_response=response)
    return [refusal.SerializeToString()]


async def _write(rpc: Rpc, owed: Owed, holds: set[Hold]) -> None:
    while oldest := await owed.get():
        answering, hold = oldest
        await rpc.write(await answering, hold)
        hold.release()
        holds.remove(hold)
        del oldest, answering  # or an idle stream would keep its last answer


async def _only_message(rpc: Rpc, hold: Hold) -> bytes:
    return await rpc.read(hold) or b""
