"""POST /v2/models/{name}/infer: the Open Inference Protocol, with Triton's binary tensors."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import msgspec
import numpy as np
import orjson

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json
from duolane.models.processing.raw_tensors import from_raw, to_raw
from duolane.models.processing.tensors import check_names, check_shape, from_json
from duolane.models.spec import DATATYPES, VARIABLE, ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.api.exchange import Incoming, encoded, select_outputs, served_headers
from duolane.server.api.sla import parse_sla, whole_number
from duolane.server.api.status import JSON, OK, Reply
from duolane.server.service import Call, Service

HEADER_LENGTH = b"inference-header-content-length"
UNSUPPORTED = ("shared_memory_region", "sequence_id", "classification")


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_decoder = msgspec.json.Decoder(_Request)


async def infer(service: Service, call: Call, incoming: Incoming) -> Reply:
    spec = call.deployment.spec
    request, binary = _parse(spec, incoming)
    parameters, asked = request.parameters or {}, request.outputs or []
    for given in (
        parameters,
        *[i.parameters for i in request.inputs],
        *[o.parameters for o in asked],
    ):
        if given and (key := next(filter(given.get, UNSUPPORTED), None)):
            raise BadInput(f"The parameter {key} is not supported. Leave it out.")
    terms = parse_sla(incoming.query, incoming.headers, parameters)
    wanted = select_outputs(spec, [output.name for output in asked])
    all_binary = parameters.get("binary_data_output", False)
    is_binary = {o.name: (o.parameters or {}).get("binary_data", all_binary) for o in asked}

    def present(outputs: Tensors) -> tuple[list[dict[str, Any]], list[bytes]]:
        described, raw = [], []
        for name in [tensor.name for tensor in wanted]:
            tensor = outputs[name]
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

    inputs = _read_inputs(spec, request.inputs, binary)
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


def _parse(spec: ModelSpec, incoming: Incoming) -> tuple[_Request, memoryview]:
    """The request's JSON, and the bytes that follow it."""
    body = incoming.body
    length = len(body)
    if HEADER_LENGTH in incoming.headers:
        name = "Inference-Header-Content-Length"
        length = whole_number(name, incoming.headers[HEADER_LENGTH].decode("latin-1"))
        if length > len(body):
            raise BadInput(f"{name} is {length}, but the body has only {len(body)} bytes.")
        if not length:
            return _one_raw_tensor(spec, len(body)), memoryview(body)
    try:
        try:
            request = _decoder.decode(body[:length])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            request = msgspec.convert(parse_json(body[:length]), _Request, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"The body is not a valid inference request: {error}.") from error
    return request, memoryview(body)[length:]


def _one_raw_tensor(spec: ModelSpec, size_bytes: int) -> _Request:
    tensor = spec.inputs[0] if len(spec.inputs) == 1 else None
    if not tensor or tensor.shape is None or tensor.shape.count(VARIABLE) > 1:
        raise BadInput("A request without JSON needs one input with at most one variable axis.")
    free = size_bytes // (tensor.dtype.itemsize * abs(prod(tensor.shape)))
    shape = [free if side == VARIABLE else side for side in tensor.shape]
    sized = _Input(tensor.name, shape, tensor.datatype, None, {"binary_data_size": size_bytes})
    return _Request([sized], parameters={"binary_data_output": True})


def _read_inputs(spec: ModelSpec, inputs: Sequence[_Input], binary: memoryview) -> Tensors:
    specs: Mapping[str, TensorSpec] = {tensor.name: tensor for tensor in spec.inputs}
    names = {given.name for given in inputs}
    check_names(spec, names)
    if len(names) < len(inputs):
        raise BadInput("An input is given twice. Give each once.")
    tensors = {}
    for given in inputs:
        tensor = specs[given.name]
        if given.datatype != tensor.datatype:
            raise BadInput(
                f"Input {tensor.name!r} must be {tensor.datatype}, not {given.datatype!r:.40}."
            )
        if given.parameters and "binary_data_size" in given.parameters:
            size = whole_number("binary_data_size", given.parameters["binary_data_size"])
            if size > len(binary):
                raise BadInput(
                    f"Input {tensor.name!r} declares {size} bytes, but only {len(binary)} follow."
                )
            values, binary = from_raw(tensor, binary[:size]), binary[size:]
        elif given.data is None:
            raise BadInput(f"Input {tensor.name!r} has neither `data` nor `binary_data_size`.")
        else:
            values = from_json(tensor, given.data)
        tensors[tensor.name] = check_shape(tensor, _shaped(given, values))
    if len(binary):
        raise BadInput(f"{len(binary)} bytes follow the last binary input. Check the sizes.")
    return tensors


def _shaped(given: _Input, values: Tensor) -> Tensor:
    try:
        if min(given.shape, default=0) >= 0:
            return np.reshape(values, given.shape)
    except (ValueError, OverflowError):
        pass
    raise BadInput(
        f"Input {given.name!r} has {values.size} values, which do not make the shape "
        f"{given.shape!r:.150}."
    )
