"""POST /models/{name}/predict: its query and its answer."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import orjson
from msgspec import Struct, structs

from duolane.models.errors import BadInput
from duolane.models.processing.media import Media, Options, Prepared, Presenter
from duolane.models.processing.tensors import NPY_MAGIC, ZIP_MAGIC
from duolane.models.spec import ModelSpec, Tensors, TensorSpec
from duolane.server.inference.body_reader import COPIED_BYTES, QUICK_BYTES, in_use, is_slow_json
from duolane.server.inference.door import Call, Service, Sla
from duolane.server.inference.items import Outcome
from duolane.server.protocols import sla
from duolane.server.protocols.common import Incoming, select_outputs, served_headers
from duolane.server.protocols.encoding import (
    GAP,
    PLAIN,
    STRUCTURED,
    Notation,
    filled,
    hold_outputs,
    is_small,
    json_array,
    json_object,
    json_tensor,
    plain_json,
    written,
)
from duolane.server.protocols.native import body as native
from duolane.server.protocols.numbers import whole_number
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply

QUERY_KEYS = (*sla.KEYS, "top_k", "threshold", "outputs")

Presented: TypeAlias = tuple[dict[str, Any], list[Piece]]  # fields, and the text for their GAP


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
    answer, large = await answer_body(service, call, terms, incoming)
    headers = [JSON, *served_headers(answer["served"])]
    if large:
        return Reply(OK, headers, b"", filled(orjson.dumps(answer), [large]))
    return Reply(OK, headers, orjson.dumps(answer))


async def answer_body(
    service: Service, call: Call, terms: Terms, incoming: Incoming
) -> tuple[dict[str, Any], list[Piece]]:
    """The answer and, if it is large, the text that goes in its GAP."""
    wanted = select_outputs(call.deployment.spec, terms.outputs)
    inputs = await _read(call, terms.sla, incoming)
    granted = incoming.grant.capped(terms.sla)
    if isinstance(inputs, Media):
        presenter = None if terms.outputs else call.deployment.interpreter.presenter
        each = partial(_present_each, incoming.hold, wanted, presenter, terms.options)
        (found, large), served = await service.interpret(call, granted, inputs, each)
    else:
        present = partial(_present, incoming.hold, wanted)
        (found, large), served = await service.infer(call, granted, inputs, present)
    version = call.version
    return {"model": version.name, "version": version.number, **found, "served": served}, large


async def _read(call: Call, asked: Sla, incoming: Incoming) -> Tensors | Media:
    body: bytes | Media = incoming.body
    if incoming.body.startswith(native.FORM_START):
        unwrap = partial(native.unwrap, incoming.body, incoming.headers.get(b"content-type", b""))
        with in_use(call):
            body = await asyncio.to_thread(unwrap) if len(incoming.body) > QUICK_BYTES else unwrap()
    if not isinstance(body, bytes):
        return body
    is_slow = len(body) > QUICK_BYTES and _is_slow_to_parse(call.deployment.spec, body)
    if not (is_slow or body.startswith(ZIP_MAGIC)):  # a small zip may expand a thousandfold
        if len(body) > COPIED_BYTES:
            return (await incoming.intake.read_in_a_thread(call, native.read, body))[1]
        return incoming.intake.read_here(call, native.read, body)[1]
    if asked.deadline_ms is None:
        asked = structs.replace(asked, deadline_ms=call.deployment.config.deadline_ms)
    return (await incoming.intake.read_apart(call, native.read, body, asked))[1]


def _is_slow_to_parse(spec: ModelSpec, body: bytes) -> bool:
    return native.is_parsed(spec, body) and (body.startswith(NPY_MAGIC) or is_slow_json(body))


def _threshold(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise BadInput(f"threshold must be a number from 0 to 1, not {text!r:.40}.")


async def _present(hold: Hold, wanted: Sequence[TensorSpec], outputs: Tensors) -> Presented:
    if is_small(outputs):
        found = {}
        for tensor in wanted:
            write = STRUCTURED.small if tensor.structured else plain_json
            found[tensor.name] = orjson.Fragment(write(outputs[tensor.name]))
        return {"outputs": found}, []
    hold_outputs(hold, outputs.values())
    texts = json_object((t.name, json_tensor(outputs[t.name], _notation(t))) for t in wanted)
    return {"outputs": GAP}, await written(hold, texts)


async def _present_each(
    hold: Hold,
    wanted: Sequence[TensorSpec],
    presenter: Presenter | None,
    options: Options,
    outcome: Outcome,
) -> Presented:
    is_one = len(outcome.items) == 1
    if presenter:
        results = map(partial(_result, presenter, options), outcome.items, outcome.outputs)
        if is_one:
            return {"results": [orjson.Fragment(next(results))]}, []
        return {"results": GAP}, await written(hold, json_array(zip(results)))
    if is_one:
        found, large = await _present(hold, wanted, outcome.outputs[0])
    else:
        # An entry for each item, so that texts of different lengths need no padding.
        hold_outputs(hold, (tensor for each in outcome.outputs for tensor in each.values()))
        entries = ((t.name, json_array(map(partial(_entry, t), outcome.outputs))) for t in wanted)
        found, large = {"outputs": GAP}, await written(hold, json_object(entries))
    cuts = [item.truncated for item in outcome.items]
    return found | ({"truncated": cuts} if any(cuts) else {}), large


def _result(presenter: Presenter, options: Options, item: Prepared, outputs: Tensors) -> bytes:
    result = presenter.result(item, outputs, options)
    cut = {"truncated": True} if item.truncated else {}
    return orjson.dumps(result | cut, option=orjson.OPT_SERIALIZE_NUMPY)


def _entry(tensor: TensorSpec, outputs: Tensors) -> Iterator[bytes]:
    values = outputs[tensor.name]
    has_batch_axis = values.shape[:1] == (1,)
    return json_tensor(values[0, ...] if has_batch_axis else values, _notation(tensor))


def _notation(tensor: TensorSpec) -> Notation:
    return STRUCTURED if tensor.structured else PLAIN
