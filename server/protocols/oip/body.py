"""A request in the Open Inference Protocol, and its body over HTTP: JSON, then binary tensors."""

from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json_file
from duolane.models.processing.raw_tensors import from_raw
from duolane.models.processing.tensors import check_names, check_shape, from_json, from_plain_json
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.protocols.sla import whole_number

HEADER_LENGTH = "Inference-Header-Content-Length"
UNSUPPORTED = ("shared_memory_region", "sequence_id")


class Input(Struct):
    """A tensor that a request sends."""

    name: Annotated[str, Meta(description="One of the model's inputs.")]
    shape: Annotated[list[int], Meta(description="The size of each axis.")]
    datatype: Annotated[str, Meta(description="The input's own, such as `FP32`.")]
    # JSON values, or a memoryview of raw ones
    data: Annotated[Any, Meta(description="Its values, flat or nested.")] = None
    parameters: Annotated[
        dict[str, Any] | None,
        Meta(description="`binary_data_size`, if its bytes follow the JSON in place of `data`."),
    ] = None


class Output(Struct):
    """An output that a request asks for."""

    name: Annotated[str, Meta(description="One of the model's outputs.")]
    parameters: Annotated[
        dict[str, Any] | None,
        Meta(
            description="`binary_data` for its bytes after the JSON, or `classification` for so "
            "many "
            "best classes."
        ),
    ] = None


class InferRequest(Struct):
    """A request in the Open Inference Protocol."""

    inputs: Annotated[list[Input], Meta(description="A tensor for each input.")]
    outputs: Annotated[
        list[Output] | None, Meta(description="Those to return. Without it, all.")
    ] = None
    id: Annotated[str | None, Meta(description="Comes back in the answer.")] = None
    parameters: Annotated[
        dict[str, Any] | None,
        Meta(
            description="Any of the query's parameters, and `binary_data_output` for all outputs "
            "as "
            "bytes."
        ),
    ] = None


_NAME = attrgetter("name")
_decoder = msgspec.json.Decoder(InferRequest)


def read(spec: ModelSpec, body: bytes, limits: BodyLimits) -> tuple[InferRequest, Tensors]:
    """Parse an all-JSON body into the request's other fields and its input tensors."""
    limits.check_json(body)
    request = _parse(body)
    return request, take_inputs(spec, request)


def read_binary(
    json_bytes: int, spec: ModelSpec, body: bytes, limits: BodyLimits
) -> tuple[InferRequest, Tensors]:
    """Parse a body with binary tensors. `json_bytes` is the value of HEADER_LENGTH."""
    if json_bytes > len(body):
        raise BadInput(f"{HEADER_LENGTH} is {json_bytes}, but the body has only {len(body)} bytes.")
    if json_bytes:
        limits.check_json(text := body[:json_bytes])
        request = _parse(text)
        _share_out(memoryview(body)[json_bytes:], request.inputs)
    else:
        request = InferRequest(
            [_one_raw_input(spec, body)], parameters={"binary_data_output": True}
        )
    return request, take_inputs(spec, request)


def take_inputs(spec: ModelSpec, request: InferRequest) -> Tensors:
    """Check the request, and move its inputs out of it, into tensors."""
    inputs, request.inputs = request.inputs, []
    if request.parameters or request.outputs:
        _refuse_unsupported(request, *(request.outputs or ()))
    specs: Sequence[TensorSpec] = spec.inputs
    if (names := list(map(_NAME, inputs))) != list(map(_NAME, specs)):
        by_name = {tensor.name: tensor for tensor in check_names(spec, set(names))}
        if len(by_name) < len(names):
            raise BadInput("An input is given twice. Give each once.")
        specs = [by_name[name] for name in names]
    tensors = {}
    for tensor, given in zip(specs, inputs):  # noqa: B905  (`strict` would slow every request)
        if given.parameters:
            _refuse_unsupported(given)
        if given.datatype != tensor.datatype:
            raise BadInput(
                f"Input {tensor.name!r} must be {tensor.datatype}, not {given.datatype!r:.40}."
            )
        values = (
            from_plain_json(tensor, given.data, given.shape) if type(given.data) is list else None
        )
        tensors[given.name] = check_shape(
            tensor, _tensor(tensor, given) if values is None else values
        )
    return tensors


def _tensor(spec: TensorSpec, given: Input) -> Tensor:
    if isinstance(given.data, memoryview):
        return _shaped(given, from_raw(spec, given.data))
    if given.data is not None:
        return _shaped(given, from_json(spec, given.data))
    _share_out(memoryview(b""), [given])  # raises if it declares bytes, since none follow
    if given.data is None:
        raise BadInput(f"Input {spec.name!r} has neither `data` nor `binary_data_size`.")
    return _tensor(spec, given)


def _refuse_unsupported(*parts: InferRequest | Input | Output) -> None:
    for part in parts:
        if part.parameters and (key := next(filter(part.parameters.get, UNSUPPORTED), None)):
            raise BadInput(f"The parameter {key} is not supported. Leave it out.")


def _parse(text: bytes) -> InferRequest:
    try:
        try:
            return _decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):  # NaN, or not plain UTF-8
            return msgspec.convert(parse_json_file(text, "The body"), InferRequest, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"The body is not a valid inference request: {error}.") from error


def _one_raw_input(spec: ModelSpec, body: bytes) -> Input:
    """A body without JSON as the model's one input, shaped by its size. BYTES is one string."""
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
    return Input(tensor.name, shape, tensor.datatype, memoryview(body))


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
