"""POST /v1/models/{name}:predict: TensorFlow Serving's REST API, and KServe's v1 protocol."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from duolane.models.errors import BadInput
from duolane.models.processing.tensors import check_count
from duolane.models.spec import ModelSpec, Tensor, Tensors, TensorSpec
from duolane.server.inference.body_reader import QUICK_BYTES, is_slow_json
from duolane.server.inference.door import Call, Service
from duolane.server.protocols.common import Incoming, served_headers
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
    written,
)
from duolane.server.protocols.sla import parse_sla
from duolane.server.protocols.tf import body as tf
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply


async def predict(service: Service, call: Call, incoming: Incoming) -> Reply:
    spec = call.deployment.spec
    if len(incoming.body) > QUICK_BYTES and is_slow_json(incoming.body):
        known = parse_sla(incoming.query, incoming.headers, {})
        request, inputs = await incoming.intake.read_apart(call, tf.read, incoming.body, known)
    else:
        request, inputs = incoming.intake.read_here(call, tf.read, incoming.body)
    is_rows, parameters = request
    terms = incoming.grant.capped(parse_sla(incoming.query, incoming.headers, parameters))

    present = partial(_present, incoming.hold, spec, is_rows)
    (body, more), served = await service.infer(call, terms, inputs, present)
    return Reply(OK, [JSON, *served_headers(served)], body, more)


async def _present(
    hold: Hold, spec: ModelSpec, is_rows: bool, outputs: Tensors
) -> tuple[bytes, Sequence[Piece]]:
    key = b'{"predictions":' if is_rows else b'{"outputs":'
    if is_rows:
        _check_rows(spec, outputs)
    if len(spec.outputs) == 1 and is_small(outputs):
        [only] = spec.outputs
        return key + _notation(only).small(outputs[only.name]) + b"}", ()
    if is_rows and len(spec.outputs) > 1:
        count = len(outputs[spec.outputs[0].name])
        if not any(tensor.size for tensor in outputs.values()):
            check_count(count, "An output has", "empty rows")
        texts = json_array(_named(spec, outputs, (row, ...)) for row in range(count))
    else:
        texts = _named(spec, outputs, (...,))
    hold_outputs(hold, outputs.values())
    return key, [*await written(hold, texts), b"}"]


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
