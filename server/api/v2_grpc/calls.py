"""The life of a gRPC call: its caller is checked, its messages are read, and each is answered."""

import asyncio
from functools import lru_cache, partial
from time import monotonic_ns
from typing import Any, TypeAlias, cast
from urllib.parse import unquote

import grpc

from duolane.models.errors import BadInput, DuolaneError
from duolane.server.api.access.gate import Gate
from duolane.server.api.budget import Hold
from duolane.server.api.context import Context
from duolane.server.api.exchange import request_id
from duolane.server.api.grant import Grant
from duolane.server.api.intake import Intake
from duolane.server.api.permissions import NOTHING
from duolane.server.api.status import TooSlow, for_the_caller, grpc_status
from duolane.server.api.v2_grpc.control import METHODS, model_of
from duolane.server.api.v2_grpc.infer import Arrival, infer
from duolane.server.api.v2_grpc.messages import parse
from duolane.server.api.v2_grpc.reads import Reads
from duolane.server.api.v2_grpc.schema import MESSAGES, SERVICE

LONGEST_ERROR = 2000  # bytes: it travels escaped in a trailer, and clients drop those over 8 KiB
UPLOAD_TIMES = 10  # how much longer a model may take to arrive than a request
STREAM_WINDOW = 64  # requests of one stream that may be under way at once
SLACK_BYTES = 128 << 20  # for whatever else the server does
STREAM_SLACK_BYTES = 2 << 30  # far more, since an idle stream looks like an unfinished message

Rpc: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Owed: TypeAlias = asyncio.Queue[tuple[asyncio.Task[bytes], Hold] | None]


class Calls:
    """gRPC cancels a handler if its caller leaves or its deadline passes, which frees its place."""

    def __init__(self, context: Context, gate: Gate, intake: Intake) -> None:
        self._context = context
        self._errors = context.metrics.api_errors
        self._timeout_s = context.settings.client_timeout_s
        self._gate = gate
        self._intake = intake
        self._budget = budget = intake.budget
        allowed_bytes = budget.size_bytes + intake.limits.body_bytes
        self._reads = Reads(budget, allowed_bytes + SLACK_BYTES)
        self._stream_reads = Reads(budget, allowed_bytes + STREAM_SLACK_BYTES)

    def check_reads(self) -> None:
        self._reads.check()
        self._stream_reads.check()

    def end_streams(self) -> None:
        self._stream_reads.is_stopping = True

    async def control(self, name: str, _: object, rpc: Rpc) -> bytes:
        (answer, needs), method, arrival = (
            METHODS[name],
            SERVICE.methods_by_name[name],
            _arrival(rpc),
        )
        try:
            grant, data = NOTHING, b""  # a stranger's message is never read: health's is empty
            if needs != "public":
                is_change = needs == "admin"
                grant = self._gate.admit(arrival.headers, needs, changes=is_change)
                data = await self._read(rpc, self._timeout_s * (UPLOAD_TIMES if is_change else 1))
            with Hold(self._budget) as hold:
                hold.add(len(data))
                request = parse(method.input_type.name, data)
                grant.require(grant.scope, model_of(request))
                fields = await answer(self._context, grant, request)
            return bytes(MESSAGES[method.output_type.name](**fields).SerializeToString())
        except Exception as problem:
            _fail(rpc, for_the_caller(problem, self._errors, arrival.id))
            return b""

    async def infer(self, _: object, rpc: Rpc) -> bytes:
        arrival, hold = _arrival(rpc), Hold(self._budget)
        try:
            grant = self._gate.admit(arrival.headers, "infer")
            data = await self._read(rpc, self._timeout_s)
            outline = parse("InferOutline", data)
            answer = bytes(
                (await self._run(data, outline, arrival, grant, hold)).SerializeToString()
            )
            hold.keep_answer(outline.model_name, len(answer))
            return answer
        except Exception as problem:
            _fail(rpc, for_the_caller(problem, self._errors, arrival.id))
            return b""
        finally:
            if hold.size_bytes:  # until gRPC has sent it
                cast(Any, rpc).add_done_callback(lambda _: hold.release())

    async def stream(self, _: object, rpc: Rpc) -> None:
        """Requests are scheduled as they come, so they can share batches. Answers keep order."""
        owed: Owed = asyncio.Queue(STREAM_WINDOW)
        holds: set[Hold] = set()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(rpc, owed, holds))
                try:
                    check_key = partial(self._gate.admit, _arrival(rpc).headers, spends=False)
                    check_key("infer")
                    while (data := await self._stream_reads.next(rpc)) is not None:
                        check_key("infer")  # it may have been revoked
                        holds.add(hold := Hold(self._budget))
                        answering = tasks.create_task(self._answer(data, _arrival(rpc), hold))
                        del data  # or an idle stream would keep its last one
                        await owed.put((answering, hold))
                except DuolaneError as error:  # it is sent after the answers that are owed
                    _fail(rpc, for_the_caller(error, self._errors))
                await owed.put(None)
        except* grpc.aio.InternalError:
            pass  # a write failed, because the caller has left
        except* TimeoutError:
            problem = f"An answer was not taken in {self._timeout_s:g} s (--client-timeout-s)."
            _fail(rpc, for_the_caller(TooSlow(problem), self._errors))
        finally:
            for hold in holds:
                hold.release()

    async def _write(self, rpc: Rpc, owed: Owed, holds: set[Hold]) -> None:
        while oldest := await owed.get():
            answering, hold = oldest
            answer = await answering
            async with asyncio.timeout(self._timeout_s):
                await rpc.write(answer)
            hold.release()
            holds.remove(hold)

    async def _answer(self, data: bytes, arrival: Arrival, hold: Hold) -> bytes:
        """In a stream, an error is an answer like any other, and the stream goes on."""
        response = MESSAGES["StreamResponse"]
        id = ""
        try:
            outline = parse("InferOutline", data)
            id = outline.id
            grant = self._gate.admit(arrival.headers, "infer")
            found = await self._run(data, outline, arrival, grant, hold)
            answer = bytes(response(infer_response=found).SerializeToString())
            hold.keep_answer(outline.model_name, len(answer))
            return answer
        except Exception as problem:
            hold.release()
            error = for_the_caller(problem, self._errors, arrival.id)
            refusal = response(error_message=str(error), infer_response={"id": id})
            return bytes(refusal.SerializeToString())

    async def _run(
        self, data: bytes, outline: Any, arrival: Arrival, grant: Grant, hold: Hold
    ) -> Any:
        try:
            hold.add(len(data))
            return await infer(self._context.service, self._intake, data, outline, arrival, grant)
        except DuolaneError as error:
            self._context.reporter.turned_away(
                arrival.id,
                arrival.ns,
                outline.model_name,
                arrival.headers.get(b"traceparent"),
                error,
            )
            raise

    async def _read(self, rpc: Rpc, timeout_s: float) -> bytes:
        if (data := await self._reads.next(rpc, timeout_s)) is None:
            raise BadInput("The call ended without a request.")
        return data


def _arrival(rpc: Rpc) -> Arrival:
    metadata: Any = rpc.invocation_metadata()
    headers = {key.encode(): value.encode() for key, value in metadata if isinstance(value, str)}
    return Arrival(
        monotonic_ns(),
        rpc.time_remaining(),
        headers,
        request_id(headers).decode(),
        _address(rpc.peer()),
    )


@lru_cache(maxsize=1024)
def _address(peer: str) -> str:
    """From `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(peer.partition(":")[2].rpartition(":")[0]).strip("[]")


def _fail(rpc: Rpc, error: DuolaneError) -> None:
    details = [(key.replace("_", "-"), str(value)) for key, value in error.details.items()]
    rpc.set_code(grpc.StatusCode[grpc_status(error)])
    rpc.set_details(str(error).encode(errors="replace")[:LONGEST_ERROR].decode(errors="ignore"))
    rpc.set_trailing_metadata((("code", error.code), *details))
