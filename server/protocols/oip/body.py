"""A request in the Open Inference Protocol, and its body over HTTP: JSON, then binary tensors."""

from collections.abc import Sequence
from math import prod
from typing import Any

import msgspec
from msgspec import Struct

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json_file
from duolane.models.processing.raw_tensors import from_raw
from duolane.models.processing.tensors import check_names, check_shape, from_json
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.protocols.numbers import whole_number

HEADER_LENGTH = "Inference-Header-Content-Length"
UNSUPPORTED = ("shared_memory_region", "sequence_id")


class Input(Struct):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None  # JSON values, or a memoryview of raw ones
    parameters: dict[str, Any] | None = None


class Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_decoder = msgspec.json.Decoder(InferRequest)


def read(
    json_bytes: int | None, spec: ModelSpec, body: bytes, limits: BodyLimits
) -> tuple[InferRequest, Tensors]:
    """The request without its inputs, and those. `json_bytes` is the value of HEADER_LENGTH."""
    if json_bytes and json_bytes > len(body):
        raise BadInput(f"{HEADER_LENGTH} is {json_bytes}, but the body has only {len(body)} bytes.")
    text = body[:json_bytes]
    limits.check_json(text)
    if json_bytes == 0:
        return InferRequest([], parameters={"binary_data_output": True}), _one_raw_tensor(
            spec, body
        )
    request = _parse(text)
    refuse_unsupported(request)
    _share_out(memoryview(body)[len(text) :], request.inputs)
    inputs, request.inputs = read_inputs(spec, request.inputs), []
    return request, inputs


def refuse_unsupported(request: InferRequest) -> None:
    parts: list[InferRequest | Input | Output] = [
        request,
        *request.inputs,
        *(request.outputs or ()),
    ]
    for part in parts:
        if part.parameters and (key := next(filter(part.parameters.get, UNSUPPORTED), None)):
            raise BadInput(f"The parameter {key} is not supported. Leave it out.")


def read_inputs(spec: ModelSpec, inputs: Sequence[Input]) -> Tensors:
    names = {given.name for given in inputs}
    specs = {tensor.name: tensor for tensor in check_names(spec, names)}
    if len(names) < len(inputs):
        raise BadInput("An input is given twice. Give each once.")
    tensors = {}
    for given in inputs:
        tensor = specs[given.name]
        if given.datatype != tensor.datatype:
            raise BadInput(
                f"Input {tensor.name!r} must be {tensor.datatype}, not {given.datatype!r:.40}."
            )
        if isinstance(given.data, memoryview):
            values = from_raw(tensor, given.data)
        elif given.data is None:
            raise BadInput(f"Input {tensor.name!r} has neither `data` nor `binary_data_size`.")
        else:
            values = from_json(tensor, given.data)
        tensors[tensor.name] = check_shape(tensor, _shaped(given, values))
    return tensors


def _parse(text: bytes) -> InferRequest:
    try:
        try:
            return _decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):  # NaN, or not plain UTF-8
            return msgspec.convert(parse_json_file(text, "The body"), InferRequest, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"The body is not a valid inference request: {error}.") from error


def _one_raw_tensor(spec: ModelSpec, body: bytes) -> Tensors:
    """Its shape follows from its size. For BYTES it is one string, with no length before it."""
    if len(spec.inputs) != 1 or (declared := spec.inputs[0].shape) is None:
        raise BadInput("A request without JSON needs a model with one input, of a declared shape.")
    [tensor] = spec.inputs
    fixed = abs(prod(declared))
    if tensor.datatype == "BYTES":
        if fixed != 1:
            raise BadInput(
                f"A request without JSON is one string, but {tensor.name!r} has {list(declared)}."
            )
        body, free = len(body).to_bytes(4, "little") + body, 1
    else:
        if declared.count(VARIABLE) > 1 and declared[0] == VARIABLE:
            declared = (1, *declared[1:])  # as in Triton, it is a batch of one
        if declared.count(VARIABLE) > 1:
            raise BadInput(
                f"A request without JSON cannot say the shape of {tensor.name!r}, which has "
                "several variable axes beside the batch's."
            )
        free = len(body) // (tensor.dtype.itemsize * fixed)
    shape = [free if side == VARIABLE else side for side in declared]
    return read_inputs(spec, [Input(tensor.name, shape, tensor.datatype, memoryview(body))])


def _share_out(binary: memoryview, inputs: Sequence[Input]) -> None:
    """Give each binary input its bytes, as its `data`."""
    for given in inputs:
        if given.parameters and "binary_data_size" in given.parameters:
            size = whole_number("binary_data_size", given.parameters["binary_data_size"])
            if size > len(binary):
                raise BadInput(
                    f"Input {given.name!r:.150} declares {size} bytes, but only {len(binary)} "
                    "follow."
                )
            given.data, binary = binary[:size], binary[size:]
    if len(binary):
        raise BadInput(f"{len(binary)} bytes follow the last binary input. Check the sizes.")


def _shaped(given: Input, values: Tensor) -> Tensor:
    try:
        if min(given.shape, default=0) >= 0:
            return values.reshape(given.shape)
    except (ValueError, OverflowError):
        pass
    raise BadInput(
        f"Input {given.name!r} has {values.size} values, which do not make the shape "
        f"{given.shape!r:.150}."
    )
