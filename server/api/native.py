"""POST /models/{name}/predict: its query and its answer."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from msgspec import Struct, structs

from duolane.models.errors import BadInput
from duolane.models.processing.media import Media, Options, Presenter
from duolane.models.processing.tensors import ZIP_MAGIC
from duolane.models.spec import Tensors, TensorSpec
from duolane.server.api import sla
from duolane.server.api.bodies import native
from duolane.server.api.bodies.numbers import whole_number
from duolane.server.api.exchange import Incoming, encoded, select_outputs, served_headers
from duolane.server.api.intake import LARGE_BYTES, in_use
from duolane.server.api.status import JSON, OK, Reply
from duolane.server.items import Outcome
from duolane.server.service import Call, Service, Sla

QUERY_KEYS = (*sla.KEYS, "top_k", "threshold", "outputs")


class Terms(Struct, frozen=True):
    """What a request, or a whole stream, asks for in its query."""

    sla: Sla
    outputs: Sequence[str]
    options: Options


_DEFAULT = Terms(Sla(), (), Options())


def parse_terms(query: Mapping[str, str], headers: Mapping[bytes, bytes]) -> Terms:
    if not query and b"x-deadline-ms" not in headers:
        return _DEFAULT
    for key in query:
        if key not in QUERY_KEYS:
            raise BadInput(f"Unknown parameter {key!r:.40}. Known: {', '.join(QUERY_KEYS)}.")
    return Terms(
        sla.parse_sla(query, headers, {}),
        query["outputs"].split(",") if query.get("outputs") else (),
        Options(
            whole_number("top_k", query["top_k"], 1) if "top_k" in query else None,
            _threshold(query["threshold"]) if "threshold" in query else None,
        ),
    )


async def predict(service: Service, call: Call, incoming: Incoming) -> Reply:
    terms = parse_terms(incoming.query, incoming.headers)
    answer = await answer_body(service, call, terms, incoming)
    return Reply(OK, [JSON, *served_headers(answer["served"])], orjson.dumps(answer))


async def answer_body(
    service: Service, call: Call, terms: Terms, incoming: Incoming
) -> dict[str, Any]:
    spec, presenter = call.deployment.spec, call.deployment.interpreter.presenter
    wanted = select_outputs(spec, terms.outputs)
    inputs = await _read(call, terms.sla, incoming)
    granted = incoming.grant.capped(terms.sla)

    async def present(outputs: Tensors) -> dict[str, Any]:
        return {"outputs": _as_json(wanted, outputs)}

    async def present_each(outcome: Outcome) -> dict[str, Any]:
        if presenter and not terms.outputs:
            return {"results": _results(presenter, outcome, terms.options)}
        cuts = [item.truncated for item in outcome.items]
        return {"outputs": _rows_as_json(wanted, outcome)} | (
            {"truncated": cuts} if any(cuts) else {}
        )

    if isinstance(inputs, Media):
        found, served = await service.interpret(call, granted, inputs, present_each)
    else:
        found, served = await service.infer(call, granted, inputs, present)
    version = call.version
    return {"model": version.name, "version": version.number, **found, "served": served}


async def _read(call: Call, asked: Sla, incoming: Incoming) -> Tensors | Media:
    body: bytes | Media = incoming.body
    if incoming.body.startswith(native.FORM_START):
        unwrap = partial(native.unwrap, incoming.body, incoming.headers.get(b"content-type", b""))
        with in_use(call):
            body = await asyncio.to_thread(unwrap) if len(incoming.body) > LARGE_BYTES else unwrap()
    if not isinstance(body, bytes):
        return body
    is_large = len(body) > LARGE_BYTES and native.is_parsed(call.deployment.spec, body)
    if not (is_large or body.startswith(ZIP_MAGIC)):  # a small zip may expand a thousandfold
        return incoming.intake.read_here(call, native.read, body)[1]
    if asked.deadline_ms is None:
        asked = structs.replace(asked, deadline_ms=call.deployment.config.deadline_ms)
    return (await incoming.intake.read_apart(call, native.read, body, asked))[1]


def _threshold(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise BadInput(f"threshold must be a number from 0 to 1, not {text!r:.40}.")


def _results(presenter: Presenter, outcome: Outcome, options: Options) -> orjson.Fragment:
    results = [
        presenter.result(item, outputs, options) | ({"truncated": True} if item.truncated else {})
        for item, outputs in zip(outcome.items, outcome.outputs, strict=True)
    ]
    return orjson.Fragment(orjson.dumps(results, option=orjson.OPT_SERIALIZE_NUMPY))


def _rows_as_json(wanted: Sequence[TensorSpec], outcome: Outcome) -> dict[str, Any]:
    """An entry for each item, so that texts of different lengths need no padding."""
    if len(outcome.outputs) == 1:
        return _as_json(wanted, outcome.outputs[0])

    def entry(tensor: TensorSpec, outputs: Tensors) -> Any:
        values = outputs[tensor.name]
        has_batch_axis = values.shape[:1] == (1,)
        if tensor.structured:
            texts = [orjson.Fragment(text) for text in values]
            return texts[0] if has_batch_axis else texts
        return encoded(values[0, ...] if has_batch_axis else values)

    return {tensor.name: [entry(tensor, each) for each in outcome.outputs] for tensor in wanted}


def _as_json(wanted: Sequence[TensorSpec], outputs: Tensors) -> dict[str, Any]:
    return {
        tensor.name: [orjson.Fragment(text) for text in outputs[tensor.name]]
        if tensor.structured
        else encoded(outputs[tensor.name])
        for tensor in wanted
    }
