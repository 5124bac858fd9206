"""POST /models/{name}/predict. A body is recognised by its content, whatever its Content-Type."""

import re
from collections.abc import Sequence
from typing import Any

import orjson

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json
from duolane.models.processing.images import FORMATS, is_image
from duolane.models.processing.tensors import (
    NPY_MAGIC,
    ZIP_MAGIC,
    check_names,
    check_shape,
    from_json,
    from_numpy_file,
)
from duolane.models.spec import ModelSpec, Tensors, TensorSpec
from duolane.server.api import sla
from duolane.server.api.exchange import Incoming, encoded, select_outputs, served_headers
from duolane.server.api.multipart import boundary_of, split_parts
from duolane.server.api.status import JSON, OK, Reply
from duolane.server.service import Call, Images, Service

QUERY_KEYS = (*sla.KEYS, "top_k", "outputs")
DEFAULT_TOP_K = 5

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")  # in UTF-16 too
_EXAMPLE = '{"inputs": {"name": [[1, 2, 3]]}}'


async def predict(service: Service, call: Call, incoming: Incoming) -> Reply:
    query, spec = incoming.query, call.deployment.spec
    for key in query:
        if key not in QUERY_KEYS:
            raise BadInput(f"Unknown parameter {key!r:.40}. Known: {', '.join(QUERY_KEYS)}.")
    terms = sla.parse_sla(query, incoming.headers, {})
    names = query["outputs"].split(",") if query.get("outputs") else ()
    wanted = select_outputs(spec, names)
    top_k = sla.whole_number("top_k", query["top_k"], 1) if "top_k" in query else DEFAULT_TOP_K
    inputs = _decode(spec, incoming)
    classifier = call.deployment.interpreter.classifier

    def present(outputs: Tensors) -> dict[str, Any]:
        answer = {"model": call.version.name, "version": call.version.number}
        if classifier and isinstance(inputs, Images) and not names:
            return answer | {"results": classifier.results(outputs, len(inputs.files), top_k)}
        return answer | {"outputs": _as_json(wanted, outputs)}

    answer, served = await service.infer(call, terms, inputs, present)
    return Reply(OK, [JSON, *served_headers(served)], orjson.dumps(answer | {"served": served}))


def _as_json(wanted: Sequence[TensorSpec], outputs: Tensors) -> dict[str, Any]:
    return {
        tensor.name: [orjson.Fragment(text) for text in outputs[tensor.name]]
        if tensor.structured
        else encoded(outputs[tensor.name])
        for tensor in wanted
    }


def _decode(spec: ModelSpec, incoming: Incoming) -> Tensors | Images:
    body = incoming.body
    if body.startswith(b"--"):
        first_line = body[2:200].splitlines()[0] if len(body) > 2 else b""
        boundary = boundary_of(incoming.headers.get(b"content-type", b"")) or first_line
        files = [data for _, data in split_parts(boundary, body)]
        if len(files) > 1:
            return Images(files)
        body = files[0] if files else b""
    if _JSON_START.match(body):
        arrays = _from_document(spec, parse_json(body))
    elif is_image(body):
        return Images([body])
    elif body.startswith((NPY_MAGIC, ZIP_MAGIC)):
        arrays = from_numpy_file(spec, body, incoming.max_body_bytes)
    else:
        raise BadInput(
            f"The body {f'starts with {body[:16]!r}' if body else 'is empty'}, so it is not an "
            f"image ({', '.join(FORMATS)}), a .npy or .npz file, or JSON such as {_EXAMPLE}. "
            "With curl, send a file as --data-binary @FILE."
        )
    return {tensor.name: check_shape(tensor, arrays[tensor.name]) for tensor in spec.inputs}


def _from_document(spec: ModelSpec, document: Any) -> Tensors:
    if not isinstance(document, dict) or "inputs" not in document:
        raise BadInput(f'The JSON must be an object with the key "inputs", as in {_EXAMPLE}.')
    if len(document) > 1:
        key = next(key for key in document if key != "inputs")
        raise BadInput(
            f'The JSON has the key {key!r:.40} beside "inputs". Options such as deadline_ms go '
            "in the query."
        )
    values = document["inputs"]
    if not isinstance(values, dict):
        if len(spec.inputs) != 1:
            raise BadInput(f'"inputs" must be an object with a key for each input: {_EXAMPLE}.')
        values = {spec.inputs[0].name: values}
    check_names(spec, values)
    return {tensor.name: from_json(tensor, values[tensor.name]) for tensor in spec.inputs}
