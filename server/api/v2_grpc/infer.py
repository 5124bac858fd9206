"""ModelInfer: from the request's message to the answer's."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.api.grant import Grant
from duolane.server.api.intake import LARGE_BYTES, Intake
from duolane.server.api.sla import LONGEST_DEADLINE_MS, parse_sla
from duolane.server.api.v2_grpc import messages
from duolane.server.api.v2_grpc.schema import MESSAGES
from duolane.server.api.v2_outputs import output_picker
from duolane.server.service import Service, Sla

_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class Arrival(Struct, frozen=True):
    """What the call says about a request, beside its message."""

    ns: int
    remaining_s: float | None  # until the call's deadline
    headers: Mapping[bytes, bytes]
    id: str
    address: str  # the client's, without its port


async def infer(
    service: Service, intake: Intake, data: bytes, outline: Any, arrival: Arrival, grant: Grant
) -> Any:
    """`outline` is `data` parsed as an InferOutline."""
    grant.require("infer", outline.model_name)
    intake.budget.check_room_to_answer(outline.model_name)
    model = outline.model_name, outline.model_version or None
    call = await service.begin(
        arrival.id,
        arrival.ns,
        *model,
        arrival.headers.get(b"traceparent"),
        grant.key_id or arrival.address,
    )
    if messages.is_parsed(call.deployment.spec, outline, len(data), LARGE_BYTES):
        known = _within(parse_sla({}, arrival.headers, {}), arrival.remaining_s)
        request, inputs = await intake.read_apart(call, messages.read, data, known)
    else:
        request, inputs = intake.read_here(call, messages.read, data)
    terms = _within(parse_sla({}, arrival.headers, request.parameters or {}), arrival.remaining_s)
    pick = output_picker(call.deployment, request.outputs or [])

    async def present(outputs: Tensors) -> Any:
        answer = MESSAGES["InferResponse"](
            model_name=call.version.name,
            model_version=str(call.version.number),
            id=outline.id or arrival.id,
        )
        for name, tensor in pick(outputs).items():
            answer.outputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
            answer.raw_output_contents.append(to_raw(tensor))
        return answer

    answer, served = await service.infer(call, grant.capped(terms), inputs, present)
    parameters = answer.parameters
    for key, value in served.items():
        setattr(parameters[key], _PARAMETERS[type(value)], value)
    return answer


def _within(terms: Sla, remaining_s: float | None) -> Sla:
    if remaining_s is None:
        return terms
    remaining_ms = max(round(remaining_s * 1000, 3), 0.001)  # 0 would mean no deadline
    deadline_ms = min(remaining_ms, terms.deadline_ms or LONGEST_DEADLINE_MS)
    return structs.replace(terms, deadline_ms=deadline_ms)
