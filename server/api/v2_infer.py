"""POST /v2/models/{name}/infer: the Open Inference Protocol, with Triton's binary tensors."""

from functools import partial
from typing import Any

import orjson

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.processing.tensors import has_strings
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.api.bodies import v2
from duolane.server.api.bodies.numbers import whole_number
from duolane.server.api.exchange import Incoming, encoded, served_headers
from duolane.server.api.intake import LARGE_BYTES
from duolane.server.api.sla import parse_sla
from duolane.server.api.status import JSON, OK, Reply
from duolane.server.api.v2_outputs import output_picker
from duolane.server.service import Call, Service

HEADER_LENGTH = v2.HEADER_LENGTH.lower().encode()


async def infer(service: Service, call: Call, incoming: Incoming) -> Reply:
    body, length = incoming.body, incoming.headers.get(HEADER_LENGTH)
    json_bytes = (
        None if length is None else whole_number(v2.HEADER_LENGTH, length.decode("latin-1"))
    )
    read = partial(v2.read, json_bytes)
    if len(body) > LARGE_BYTES and (
        json_bytes is None or json_bytes > LARGE_BYTES or has_strings(call.deployment.spec)
    ):
        known = parse_sla(incoming.query, incoming.headers, {})
        request, inputs = await incoming.intake.read_apart(call, read, body, known)
    else:
        request, inputs = incoming.intake.read_here(call, read, body)
    parameters, asked = request.parameters or {}, request.outputs or []
    terms = incoming.grant.capped(parse_sla(incoming.query, incoming.headers, parameters))
    pick = output_picker(call.deployment, asked)
    all_binary = parameters.get("binary_data_output", False)
    is_binary = {o.name: (o.parameters or {}).get("binary_data", all_binary) for o in asked}

    async def present(outputs: Tensors) -> tuple[list[dict[str, Any]], list[bytes]]:
        described, raw = [], []
        for name, tensor in pick(outputs).items():
            entry: dict[str, Any] = {
                "name": name,
                "datatype": DATATYPES[tensor.dtype],
                "shape": tensor.shape,
            }
            if is_binary.get(name, all_binary):
                raw.append(to_raw(tensor))
                described.append(entry | {"parameters": {"binary_data_size": len(raw[-1])}})
            else:
                described.append(entry | {"data": encoded(tensor.ravel())})
        return described, raw

    (outputs, raw), served = await service.infer(call, terms, inputs, present)
    header = orjson.dumps(
        {
            "model_name": call.version.name,
            "model_version": str(call.version.number),
            "id": request.id or call.id,
            "parameters": served,
            "outputs": outputs,
        }
    )
    if not raw:
        return Reply(OK, [JSON, *served_headers(served)], header)
    framing = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(header))]
    return Reply(OK, framing + served_headers(served), b"".join([header, *raw]))
