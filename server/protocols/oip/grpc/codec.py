"""ModelInfer: from the request's message to the answer's."""

from collections.abc import Awaitable, Sequence
from typing import Any

from msgspec import structs, to_builtins

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.inference.body_process import Read
from duolane.server.inference.body_reader import place_for
from duolane.server.inference.call import Call, Place
from duolane.server.protocols.encoding import as_parameters, hold_outputs, is_small, raw_pieces
from duolane.server.protocols.oip.body import InferRequest
from duolane.server.protocols.oip.grpc import messages
from duolane.server.protocols.oip.grpc.large import Inference, sized_field
from duolane.server.protocols.oip.grpc.schema import MESSAGES
from duolane.server.protocols.oip.outputs import Classify, choose_outputs
from duolane.server.protocols.sla import LONGEST_DEADLINE_MS, sla_of
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import OK, Reply

_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_RAW = MESSAGES["InferResponse"].DESCRIPTOR.fields_by_name["raw_output_contents"].number


class GrpcCodec:
    _names: Sequence[str] = ()  # of the outputs, if the request chose some
    _classify: Classify | None = None

    def __init__(self, id: str, split: Inference | None, remaining_ns: int | None) -> None:
        """A large message comes `split`. `remaining_ns` is the time to the call's own deadline."""
        self._id = id
        self._split = split
        self._remaining_ns = remaining_ns
        self._contents: list[Piece] = []  # large ones, as the fields that follow the message

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        split, self._split = self._split, None
        if not split:
            return messages.read, "here"
        needs_parsing = split.needs_parsing(call.deployment.spec)
        return messages.read if needs_parsing else split.read, place_for(body, needs_parsing)

    def sla(self, call: Call, request: InferRequest | None) -> Sla:
        sla = sla_of(b"", call.headers, request.parameters if request else None)
        if request and request.outputs:
            self._names, self._classify = choose_outputs(call.deployment, request.outputs)
        if self._remaining_ns is None:
            return sla
        remaining_ms = max(round(self._remaining_ns / 1e6, 3), 0.001)  # 0 would mean no deadline
        deadline_ms = min(remaining_ms, sla.deadline_ms or LONGEST_DEADLINE_MS)
        return structs.replace(sla, deadline_ms=deadline_ms)

    def encode(self, call: Call, outputs: Tensors) -> Awaitable[None] | None:
        self._answer: Any = MESSAGES["InferResponse"](
            model_name=call.record.model, model_version=str(call.version), id=self._id
        )
        if self._names:
            outputs = {name: outputs[name] for name in self._names}
        if self._classify or not is_small(outputs):
            return self._encode_in_slices(call.hold, outputs)
        self._describe(outputs)
        self._answer.raw_output_contents.extend(map(to_raw, outputs.values()))
        return None

    def reply(self, call: Call, served: Served) -> Reply:
        parameters = self._answer.parameters
        for key, value in to_builtins(as_parameters(served) if served.steps else served).items():
            setattr(parameters[key], _PARAMETERS[type(value)], value)
        return Reply(OK, b"", self._answer.SerializeToString(), self._contents)

    async def _encode_in_slices(self, hold: Hold, outputs: Tensors) -> None:
        if self._classify:
            outputs = await self._classify(outputs)
        hold_outputs(hold, outputs.values())
        self._describe(outputs)
        for tensor in outputs.values():
            self._contents += sized_field(_RAW, await raw_pieces(hold, tensor))

    def _describe(self, outputs: Tensors) -> None:
        for name, tensor in outputs.items():
            self._answer.outputs.add(
                name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape
            )
