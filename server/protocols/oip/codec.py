"""POST /v2/models/{name}/infer: the Open Inference Protocol, with Triton's binary tensors."""

from functools import partial
from typing import Any, TypeAlias

import orjson

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.processing.tensors import has_strings
from duolane.models.spec import DATATYPES, Tensors
from duolane.server.inference.body_reader import COPIED_BYTES, QUICK_BYTES, is_slow_json
from duolane.server.inference.door import Call, Service
from duolane.server.protocols.common import Incoming, served_headers
from duolane.server.protocols.encoding import (
    GAP,
    PLAIN,
    filled,
    hold_outputs,
    is_small,
    json_tensor,
    plain_json,
    raw_pieces,
    written,
)
from duolane.server.protocols.numbers import whole_number
from duolane.server.protocols.oip import body as v2
from duolane.server.protocols.oip.outputs import output_picker
from duolane.server.protocols.sla import parse_sla
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply

HEADER_LENGTH = v2.HEADER_LENGTH.lower().encode()
_BINARY = (b"content-type", b"application/octet-stream")

Texts: TypeAlias = list[list[Piece]]  # of a large answer, one for each GAP


async def infer(service: Service, call: Call, incoming: Incoming) -> Reply:
    body, length = incoming.body, incoming.headers.get(HEADER_LENGTH)
    json_bytes = (
        None if length is None else whole_number(v2.HEADER_LENGTH, length.decode("latin-1"))
    )
    read = partial(v2.read, json_bytes)
    if len(body) > QUICK_BYTES and (
        is_slow_json(body, json_bytes)
        or (json_bytes is not None and has_strings(call.deployment.spec))
    ):
        known = parse_sla(incoming.query, incoming.headers, {})
        request, inputs = await incoming.intake.read_apart(call, read, body, known)
    elif len(body) > COPIED_BYTES:
        request, inputs = await incoming.intake.read_in_a_thread(call, read, body)
    else:
        request, inputs = incoming.intake.read_here(call, read, body)
    parameters, asked = request.parameters or {}, request.outputs or []
    terms = incoming.grant.capped(parse_sla(incoming.query, incoming.headers, parameters))
    pick = output_picker(call.deployment, asked) if asked else None
    all_binary = parameters.get("binary_data_output", False)
    is_binary = {o.name: (o.parameters or {}).get("binary_data", all_binary) for o in asked}

    async def present(outputs: Tensors) -> tuple[list[dict[str, Any]], list[Piece], Texts | None]:
        if pick:
            outputs = await pick(outputs)
        texts: Texts | None = None if is_small(outputs) else []
        if texts is not None:
            hold_outputs(incoming.hold, outputs.values())
        described = []
        raw: list[Piece] = []
        for name, tensor in outputs.items():
            entry: dict[str, Any] = {
                "name": name,
                "datatype": DATATYPES[tensor.dtype],
                "shape": tensor.shape,
            }
            if not is_binary.get(name, all_binary):
                if texts is None:
                    entry["data"] = orjson.Fragment(plain_json(tensor.ravel()))
                else:
                    entry["data"] = GAP
                    texts.append(await written(incoming.hold, json_tensor(tensor.ravel(), PLAIN)))
            elif texts is None:
                raw.append(data := to_raw(tensor))
                entry["parameters"] = {"binary_data_size": len(data)}
            else:
                raw += (pieces := await raw_pieces(incoming.hold, tensor))
                entry["parameters"] = {"binary_data_size": sum(map(len, pieces))}
            described.append(entry)
        return described, raw, texts

    (outputs, raw, texts), served = await service.infer(call, terms, inputs, present)
    header = orjson.dumps(
        {
            "model_name": call.version.name,
            "model_version": str(call.version.number),
            "id": request.id or call.id,
            "parameters": served,
            "outputs": outputs,
        }
    )
    if texts is None:
        framing = [_BINARY, (HEADER_LENGTH, b"%d" % len(header))] if raw else [JSON]
        return Reply(OK, framing + served_headers(served), b"".join([header, *raw]))
    pieces = filled(header, texts)
    framing = [_BINARY, (HEADER_LENGTH, b"%d" % sum(map(len, pieces)))] if raw else [JSON]
    return Reply(OK, framing + served_headers(served), b"", pieces + raw)
