"""POST /v2/models/{name}/infer: the Open Inference Protocol, with Triton's binary tensors."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta, Raw, Struct

from duolane.models.processing.raw_tensors import to_raw
from duolane.models.processing.tensors import has_strings
from duolane.models.spec import DATATYPES, Tensor, Tensors
from duolane.server.inference.body_process import Read
from duolane.server.inference.body_reader import QUICK_BYTES, is_slow_json, place_for
from duolane.server.inference.call import Call, Place
from duolane.server.protocols import encoding
from duolane.server.protocols.encoding import is_small, plain_json, served_headers, to_json_text
from duolane.server.protocols.oip import body as oip
from duolane.server.protocols.oip.outputs import Classify, choose_outputs
from duolane.server.protocols.sla import sla_of, whole_number
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply

_HEADER_LENGTH = oip.HEADER_LENGTH.lower().encode()
_BINARY = b"content-type: application/octet-stream\r\n" + _HEADER_LENGTH + b": %d\r\n"


class OutputTensor(TypedDict):
    """A tensor that the model gave."""

    name: Annotated[str, Meta(description="The output's name.")]
    datatype: Annotated[str, Meta(description="Such as `FP32`.")]
    shape: Annotated[tuple[int, ...], Meta(description="The size of each axis.")]
    data: NotRequired[Annotated[Any, Meta(description="Its values, as one flat list.")]]
    parameters: NotRequired[
        Annotated[
            dict[str, int], Meta(description="`binary_data_size`, if its bytes follow the JSON.")
        ]
    ]


class InferAnswer(TypedDict):
    """An answer in the Open Inference Protocol."""

    model_name: Annotated[str, Meta(description="The model.")]
    model_version: Annotated[str, Meta(description="The version that answered.")]
    id: Annotated[str, Meta(description="The request's own, or else that of X-Request-Id.")]
    parameters: Annotated[Served, Meta(description="How the request was served.")]
    outputs: Annotated[list[OutputTensor], Meta(description="Those asked for, or all.")]


class OipCodec(Struct):
    _id: str | None = None
    _names: Sequence[str] = ()  # of the outputs, if the request chose some
    _classify: Classify | None = None
    _binary: Sequence[str] = ()  # the names of the outputs that follow the JSON
    _outputs: list[OutputTensor] = []
    _raw: list[Piece] = []
    _texts: Sequence[list[Piece]] = ()  # of large outputs, one for each GAP

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        read: Read = oip.read
        json_bytes = None
        if (length := call.headers.get(_HEADER_LENGTH)) is not None:
            json_bytes = whole_number(oip.HEADER_LENGTH, length.decode("latin-1"))
            read = partial(oip.read_binary, json_bytes)
        if len(body) <= QUICK_BYTES:
            return read, "here"
        has_raw_strings = json_bytes is not None and has_strings(call.deployment.spec)
        return read, place_for(body, has_raw_strings or is_slow_json(body, json_bytes))

    def sla(self, call: Call, request: oip.InferRequest | None) -> Sla:
        if request is None:
            return sla_of(call.query, call.headers, None)
        self._id, parameters = request.id, request.parameters
        if request.outputs or parameters:
            asked = request.outputs or ()
            self._names, self._classify = choose_outputs(call.deployment, asked)
            default = parameters and parameters.get("binary_data_output")
            own = {each.name: (each.parameters or {}).get("binary_data", default) for each in asked}
            self._binary = [name for name in self._names if own.get(name, default)]
        return sla_of(call.query, call.headers, parameters)

    def encode(self, call: Call, outputs: Tensors) -> Awaitable[None] | None:
        if self._names:
            outputs = {name: outputs[name] for name in self._names}
        if self._classify or not is_small(outputs):
            return self._encode_in_slices(call.hold, outputs)
        for name, tensor in outputs.items():
            entry = _describe(name, tensor)
            if name in self._binary:
                self._raw.append(data := to_raw(tensor))
                entry["parameters"] = {"binary_data_size": len(data)}
            else:
                entry["data"] = Raw(plain_json(tensor.ravel()))
            self._outputs.append(entry)
        return None

    def reply(self, call: Call, served: Served) -> Reply:
        answer: InferAnswer = {
            "model_name": call.record.model,
            "model_version": str(call.version),
            "id": self._id or call.record.id,
            "parameters": encoding.as_parameters(served) if served.steps else served,
            "outputs": self._outputs,
        }
        text = to_json_text(answer)
        if not (self._texts or self._raw):
            return Reply(OK, JSON + served_headers(served), text)
        pieces = encoding.filled(text, self._texts)
        framing = _BINARY % sum(map(len, pieces)) if self._raw else JSON
        return Reply(OK, framing + served_headers(served), b"", pieces + self._raw)

    async def _encode_in_slices(self, hold: Hold, outputs: Tensors) -> None:
        if self._classify:
            outputs = await self._classify(outputs)
        encoding.hold_outputs(hold, outputs.values())
        self._texts = texts = []
        for name, tensor in outputs.items():
            entry = _describe(name, tensor)
            if name in self._binary:
                self._raw += (pieces := await encoding.raw_pieces(hold, tensor))
                entry["parameters"] = {"binary_data_size": sum(map(len, pieces))}
            else:
                entry["data"] = encoding.GAP
                values = encoding.json_tensor(tensor.ravel(), encoding.PLAIN)
                texts.append(await encoding.written(hold, values))
            self._outputs.append(entry)


def _describe(name: str, tensor: Tensor) -> OutputTensor:
    return {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
