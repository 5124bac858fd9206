"""POST /v1/models/{name}:predict: TensorFlow Serving's REST API, and KServe's v1 protocol."""

import json
from collections.abc import Awaitable, Iterator, Sequence
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta

from duolane.models.errors import BadInput
from duolane.models.processing.tensors import check_count
from duolane.models.spec import ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.inference.body_process import Read
from duolane.server.inference.body_reader import QUICK_BYTES, is_slow_json
from duolane.server.inference.call import Call, Place
from duolane.server.protocols.encoding import (
    BASE64,
    PLAIN,
    STRUCTURED,
    Notation,
    hold_outputs,
    is_small,
    json_array,
    json_object,
    json_tensor,
    plain_json,
    served_headers,
    written,
)
from duolane.server.protocols.sla import sla_of
from duolane.server.protocols.tf import body as tf
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply


class TfAnswer(TypedDict, total=False):
    """The raw outputs: one is bare, and several are an object. The headers tell the lane."""

    predictions: Annotated[list[Any], Meta(description="For `instances`: an entry for each row.")]
    outputs: Annotated[Any, Meta(description="For `inputs`: whole tensors.")]


class TfCodec:
    _more: Sequence[Piece] = ()

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        return tf.read, "process" if len(body) > QUICK_BYTES and is_slow_json(body) else "here"

    def sla(self, call: Call, request: tf.PredictRequest | None) -> Sla:
        self._is_rows, parameters = request or (False, {})
        return sla_of(call.query, call.headers, parameters)

    def encode(self, call: Call, outputs: Tensors) -> Awaitable[None] | None:
        spec = call.deployment.spec
        self._body = b'{"predictions":' if self._is_rows else b'{"outputs":'
        if self._is_rows:
            _check_rows(spec, outputs)
        if len(spec.outputs) > 1 or not is_small(outputs):
            return self._encode_in_slices(call.hold, spec, outputs)
        [only] = spec.outputs
        self._body += _notation(only).small(outputs[only.name]) + b"}"
        return None

    def reply(self, call: Call, served: Served) -> Reply:
        return Reply(OK, JSON + served_headers(served), self._body, self._more)

    async def _encode_in_slices(self, hold: Hold, spec: ModelSpec, outputs: Tensors) -> None:
        if self._is_rows and len(spec.outputs) > 1:
            count = len(outputs[spec.outputs[0].name])
            if not any(tensor.size for tensor in outputs.values()):
                check_count(count, "An output has", "empty rows")
            texts = json_array(_named(spec, outputs, (row, ...)) for row in range(count))
        else:
            texts = _named(spec, outputs, (...,))
        hold_outputs(hold, outputs.values())
        self._more = [*await written(hold, texts), b"}"]


def _check_rows(spec: ModelSpec, outputs: Tensors) -> None:
    tensors = [outputs[tensor.name] for tensor in spec.outputs]
    if len({tensor.shape[:1] for tensor in tensors}) > 1 or not tensors[0].ndim:
        shapes = {tensor.name: list(outputs[tensor.name].shape) for tensor in spec.outputs}
        raise BadInput(f'The outputs {shapes} share no first axis. Send "inputs", not "instances".')


def _named(spec: ModelSpec, outputs: Tensors, part: tuple[Any, ...]) -> Iterator[bytes]:
    """One output is bare, and several are an object."""
    members = [(t.name, json_tensor(outputs[t.name][part], _notation(t))) for t in spec.outputs]
    return json_object(members) if len(members) > 1 else members[0][1]


def _notation(tensor: TensorSpec) -> Notation:
    if tensor.structured:
        return STRUCTURED
    return BASE64 if tensor.datatype == "BYTES" and tensor.name.endswith("_bytes") else _BARE_NAN


def _with_bare_nan(tensor: Tensor) -> bytes:
    if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
        return json.dumps(tensor.tolist()).encode()
    return plain_json(tensor)


_BARE_NAN = PLAIN._replace(small=_with_bare_nan)
