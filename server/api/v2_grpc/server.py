"""The gRPC server. Its handlers run on the event loop that HTTP uses."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic_ns
from typing import Any, Self, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from duolane.models.errors import BadInput, SetupError
from duolane.server.api.context import Context
from duolane.server.api.status import for_the_caller, grpc_status
from duolane.server.api.v2_grpc.control import METHODS
from duolane.server.api.v2_grpc.infer import Arrival, infer
from duolane.server.api.v2_grpc.schema import MESSAGES, SERVICE
from duolane.server.service import Service

LARGEST_MESSAGE = 2**31 - 1
LONGEST_ERROR = 2000  # bytes: it travels escaped in a trailer, and clients drop those over 8 KiB
STREAM_WINDOW = 64  # requests of one stream that may be under way at once

Rpc: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Answerer: TypeAlias = Callable[[bytes, Arrival], Awaitable[Any]]


class GrpcServer:
    def __init__(self, service: Service, context: Context, address: str) -> None:
        self._service = service
        self._context = context
        self._address = address
        # Every method is registered as a stream of requests, which is the same on the wire. Its
        # handler then starts when the call does, and the time to receive counts, as over HTTP.
        answerers: dict[str, Answerer] = {name: partial(self._control, name) for name in METHODS}
        handlers: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(partial(_answer_once, answerer))
            for name, answerer in (answerers | {"ModelInfer": self._infer}).items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        limit = min(context.settings.max_body_mib << 20, LARGEST_MESSAGE)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)],
            # With so_reuseport, a second server would quietly take half of the connections.
            options=[("grpc.max_receive_message_length", limit), ("grpc.so_reuseport", 0)],
        )

    async def __aenter__(self) -> Self:
        try:
            self._server.add_insecure_port(self._address)
        except RuntimeError as error:
            raise SetupError(f"Cannot listen on {self._address}. Set --grpc-port.") from error
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        await self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(None)

    async def drain(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def _control(self, name: str, data: bytes, arrival: Arrival) -> Any:
        method = SERVICE.methods_by_name[name]
        fields = await METHODS[name](self._context, _parse(method.input_type.name, data))
        return MESSAGES[method.output_type.name](**fields)

    async def _infer(self, data: bytes, arrival: Arrival) -> Any:
        return await infer(self._service, _parse("InferRequest", data), arrival)

    async def _stream(self, requests: AsyncIterator[bytes], rpc: Rpc) -> None:
        """Requests are scheduled as they come, so they can share batches. Answers keep order."""
        answers: asyncio.Queue[asyncio.Task[Any] | None] = asyncio.Queue(STREAM_WINDOW)

        async def write_answers() -> None:
            while answer := await answers.get():
                await rpc.write((await answer).SerializeToString())

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(write_answers())
                async for data in requests:
                    await answers.put(tasks.create_task(self._infer_in_stream(data, _arrival(rpc))))
                await answers.put(None)
        except* grpc.aio.InternalError:
            pass  # a write failed, because the caller has left

    async def _infer_in_stream(self, data: bytes, arrival: Arrival) -> Any:
        """An error is an answer like any other, and the stream goes on."""
        response = MESSAGES["StreamResponse"]
        id = ""
        try:
            request = _parse("InferRequest", data)
            id = request.id
            return response(infer_response=await infer(self._service, request, arrival))
        except Exception as error:
            return response(error_message=str(for_the_caller(error)), infer_response={"id": id})


async def _answer_once(answerer: Answerer, _: object, rpc: Rpc) -> bytes:
    """gRPC cancels this if the caller leaves or its deadline passes, which frees its place."""
    arrival = _arrival(rpc)
    try:
        data = await rpc.read()
        if not isinstance(data, bytes):
            raise BadInput("The call ended without a request.")
        answer: bytes = (await answerer(data, arrival)).SerializeToString()
        return answer
    except Exception as problem:
        error = for_the_caller(problem)
        details = [(key.replace("_", "-"), str(value)) for key, value in error.details.items()]
        rpc.set_code(grpc.StatusCode[grpc_status(error)])
        rpc.set_details(str(error).encode(errors="replace")[:LONGEST_ERROR].decode(errors="ignore"))
        rpc.set_trailing_metadata((("code", error.code), *details))
        return b""


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a trace when it cannot answer a call that it ended itself, as for its size."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _arrival(rpc: Rpc) -> Arrival:
    metadata: Any = rpc.invocation_metadata()
    headers = {key.encode(): value.encode() for key, value in metadata if isinstance(value, str)}
    return Arrival(monotonic_ns(), rpc.time_remaining(), headers)


def _parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError as error:
        raise BadInput("The request is not a valid protobuf message for this method.") from error
