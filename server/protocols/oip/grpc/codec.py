"""ModelInfer: from the request's message to the answer's."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.auth.grant import Grant
from duolane.server.inference.body_reader import COPIED_BYTES, Intake
from duolane.server.inference.door import Service, Sla
from duolane.server.protocols.encoding import hold_outputs, is_small, raw_pieces
from duolane.server.protocols.oip.grpc import messages
from duolane.server.protocols.oip.grpc.fields import sized_field
from duolane.server.protocols.oip.grpc.large import Inference
from duolane.server.protocols.oip.grpc.schema import MESSAGES
from duolane.server.protocols.oip.outputs import output_picker
from duolane.server.protocols.sla import LONGEST_DEADLINE_MS, parse_sla
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece

_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_RAW = MESSAGES["InferResponse"].DESCRIPTOR.fields_by_name["raw_output_contents"].number


class Arrival(Struct, frozen=True):
    """What the call says about a request, beside its message."""

    ns: int
    remaining_s: float | None  # until the call's deadline
    headers: Mapping[bytes, bytes]
    id: str
    hold: Hold


async def infer(
    service: Service,
    intake: Intake,
    data: bytes,
    split: Inference | None,
    outline: Any,
    arrival: Arrival,
    grant: Grant,
) -> list[Piece]:
    """`outline` is `data` parsed as an InferOutline. A large one also comes `split`."""
    hold = arrival.hold
    hold.model = model = outline.model_name
    grant.require("infer", model)
    if intake.budget.unread:
        intake.budget.check_room_to_answer(hold.caller, model)
    traceparent = arrival.headers.get(b"traceparent")
    version = outline.model_version or None
    call = await service.begin(arrival.id, arrival.ns, model, version, traceparent, hold.caller)
    if not split:
        request, inputs = intake.read_here(call, messages.read, data)
    elif split.is_parsed(call.deployment.spec):
        known = _within(parse_sla({}, arrival.headers, {}), arrival.remaining_s)
        request, inputs = await intake.read_apart(call, messages.read, data, known)
    elif len(data) > COPIED_BYTES:
        request, inputs = await intake.read_in_a_thread(call, split.read, data)
    else:
        request, inputs = intake.read_here(call, split.read, data)
    terms = _within(parse_sla({}, arrival.headers, request.parameters or {}), arrival.remaining_s)
    pick = output_picker(call.deployment, request.outputs) if request.outputs else None

    async def present(outputs: Tensors) -> tuple[Any, list[Piece]]:
        """The message, and large contents as the fields that follow it."""
        if pick:
            outputs = await pick(outputs)
        answer = MESSAGES["InferResponse"](
            model_name=call.version.name,
            model_version=str(call.version.number),
            id=outline.id or arrival.id,
        )
        contents: list[Piece] = []
        if not (is_quick := is_small(outputs)):
            hold_outputs(hold, outputs.values())
        for name, tensor in outputs.items():
            answer.outputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
            if is_quick:
                answer.raw_output_contents.append(to_raw(tensor))
            else:
                contents += sized_field(_RAW, await raw_pieces(hold, tensor))
        return answer, contents

    (answer, contents), served = await service.infer(call, grant.capped(terms), inputs, present)
    parameters = answer.parameters
    for key, value in served.items():
        setattr(parameters[key], _PARAMETERS[type(value)], value)
    return [answer.SerializeToString(), *contents]


def _within(terms: Sla, remaining_s: float | None) -> Sla:
    if remaining_s is None:
        return terms
    remaining_ms = max(round(remaining_s * 1000, 3), 0.001)  # 0 would mean no deadline
    deadline_ms = min(remaining_ms, terms.deadline_ms or LONGEST_DEADLINE_MS)
    return structs.replace(terms, deadline_ms=deadline_ms)
