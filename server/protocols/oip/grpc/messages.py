"""From a message's bytes to a model's inputs. Runs in the body reader, so imports no engine."""

from typing import Any

from google.protobuf.message import DecodeError

from duolane.models.errors import BadInput
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.protocols.oip.body import (
    InferRequest,
    Input,
    Output,
    take_inputs,
)
from duolane.server.protocols.oip.grpc.schema import MESSAGES, values_of

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError as error:
        raise BadInput("The request is not a valid protobuf message for this method.") from error


def read(spec: ModelSpec, data: bytes, limits: BodyLimits) -> tuple[InferRequest, Tensors]:
    """Parse a message into the request's other fields and its input tensors."""
    request = as_request(parse("InferRequest", data))
    return request, take_inputs(spec, request)


def as_request(message: Any) -> InferRequest:
    tensors, raw = message.inputs, message.raw_input_contents
    if raw and (len(raw) != len(tensors) or any(t.contents.ByteSize() for t in tensors)):
        raise BadInput(
            f"There are {len(tensors)} inputs and {len(raw)} raw_input_contents. Give every input "
            "an entry there, or every input its `contents`, and not both."
        )
    data = [memoryview(entry) for entry in raw] or map(_typed, tensors)
    return InferRequest(
        inputs=[
            Input(t.name, list(t.shape), t.datatype, values, values_of(t.parameters))
            for t, values in zip(tensors, data, strict=True)
        ],
        outputs=[Output(output.name, values_of(output.parameters)) for output in message.outputs],
        parameters=values_of(message.parameters),
    )


def _typed(tensor: Any) -> memoryview | list[int]:
    field = _CONTENTS.get(tensor.datatype)
    if field is None or any(given.name != field for given, _ in tensor.contents.ListFields()):
        raise BadInput(
            f"Input {tensor.name!r:.150} is {tensor.datatype!r:.40}, so its values go in "
            f"{field or 'raw_input_contents'}."
        )
    values = getattr(tensor.contents, field)
    if tensor.datatype == "BYTES":
        return memoryview(b"".join(len(text).to_bytes(4, "little") + text for text in values))
    return memoryview(b"".join(values)) if tensor.datatype.startswith("FP") else list(values)
