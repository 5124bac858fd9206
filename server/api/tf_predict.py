"""POST /v1/models/{name}:predict: TensorFlow Serving's REST API, and KServe's v1 protocol."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from duolane.models.errors import BadInput
from duolane.models.spec import ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.api.bodies import tf
from duolane.server.api.exchange import Incoming, encoded, served_headers
from duolane.server.api.intake import LARGE_BYTES
from duolane.server.api.sla import parse_sla
from duolane.server.api.status import JSON, OK, Reply
from duolane.server.service import Call, Service


async def predict(service: Service, call: Call, incoming: Incoming) -> Reply:
    spec = call.deployment.spec
    if len(incoming.body) > LARGE_BYTES:
        known = parse_sla(incoming.query, incoming.headers, {})
        request, inputs = await incoming.intake.read_apart(call, tf.read, incoming.body, known)
    else:
        request, inputs = incoming.intake.read_here(call, tf.read, incoming.body)
    is_rows, parameters = request
    terms = incoming.grant.capped(parse_sla(incoming.query, incoming.headers, parameters))

    async def present(outputs: Tensors) -> bytes:
        answer = {"predictions": _rows(spec, outputs)} if is_rows else _columns(spec, outputs)
        return orjson.dumps(answer)

    body, served = await service.infer(call, terms, inputs, present)
    return Reply(OK, [JSON, *served_headers(served)], body)


def _columns(spec: ModelSpec, outputs: Tensors) -> dict[str, Any]:
    return {"outputs": _named(spec, [_as_json(t, outputs[t.name]) for t in spec.outputs])}


def _rows(spec: ModelSpec, outputs: Tensors) -> Any:
    tensors = [outputs[tensor.name] for tensor in spec.outputs]
    if len({tensor.shape[:1] for tensor in tensors}) > 1 or not tensors[0].ndim:
        shapes = {tensor.name: list(outputs[tensor.name].shape) for tensor in spec.outputs}
        raise BadInput(f'The outputs {shapes} share no first axis. Send "inputs", not "instances".')
    if len(tensors) == 1:
        return _as_json(spec.outputs[0], tensors[0])
    return [
        _named(spec, [_as_json(t, outputs[t.name][row, ...]) for t in spec.outputs])
        for row in range(len(tensors[0]))
    ]


def _named(spec: ModelSpec, values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    return {tensor.name: value for tensor, value in zip(spec.outputs, values, strict=True)}


def _as_json(spec: TensorSpec, tensor: Tensor) -> Any:
    if spec.structured or (spec.datatype == "BYTES" and spec.name.endswith("_bytes")):
        wrap = np.frompyfunc(orjson.Fragment if spec.structured else _as_b64, 1, 1)
        return np.asarray(wrap(tensor), dtype=object).tolist()
    if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
        return orjson.Fragment(json.dumps(tensor.tolist()))  # here NaN and Infinity are bare
    return encoded(tensor)


def _as_b64(text: str) -> dict[str, str]:
    return {"b64": base64.b64encode(text.encode()).decode()}
