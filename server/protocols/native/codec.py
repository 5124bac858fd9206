"""POST /models/{name}/predict: its query and its answer."""

from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, Any, NotRequired, TypedDict

import orjson
from msgspec import Meta, Raw, Struct, structs

from duolane.models.errors import BadInput
from duolane.models.processing.media import Options, Prepared
from duolane.models.processing.tasks.base import Result, Task
from duolane.models.processing.tensors import NPY_MAGIC, ZIP_MAGIC
from duolane.models.spec import ModelSpec, Tensors, TensorSpec
from duolane.server.inference.body_process import Read
from duolane.server.inference.body_reader import QUICK_BYTES, is_slow_json, place_for
from duolane.server.inference.call import Call, Place
from duolane.server.inference.preprocessing import ItemOutputs
from duolane.server.protocols import sla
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
    select_outputs,
    served_headers,
    to_json_text,
    written,
)
from duolane.server.protocols.native import body as native
from duolane.server.protocols.sla import whole_number
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Served
from duolane.server.transport.budget import Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply


class PredictOptions(TypedDict, total=False):
    """What the query takes beside the SLA."""

    top_k: Annotated[int, Meta(description="How many classes to give. Without it, 5.")]
    threshold: Annotated[float, Meta(description="The least score to report, from 0 to 1.")]
    prompt_name: Annotated[str, Meta(description="One of the config's `text.prompts`.")]
    outputs: Annotated[
        str, Meta(description="Gives these raw outputs, separated by commas, and no `results`.")
    ]


class Prediction(TypedDict):
    """The model's answer, with either `results` or `outputs`, and how it was served."""

    model: Annotated[str, Meta(description="The model's name.")]
    version: Annotated[int, Meta(description="The version that answered.")]
    results: NotRequired[
        Annotated[
            list[Result],
            Meta(description="One for each picture, text or pair, if the model has a `task`."),
        ]
    ]
    outputs: NotRequired[
        Annotated[
            dict[str, Any],
            Meta(description="Otherwise, nested lists by output. NaN and infinities are strings."),
        ]
    ]
    truncated: NotRequired[
        Annotated[
            list[bool], Meta(description="With `outputs`, if any text was cut: which of them were.")
        ]
    ]
    served: Annotated[Served, Meta(description="The lane that ran it, and where its time went.")]


class _Payload(TypedDict, total=False):
    results: Any
    outputs: Any
    truncated: list[bool]


QUERY_KEYS = (*sla.KEYS, *PredictOptions.__annotations__)


class Terms(Struct, frozen=True):
    """What a request, or a whole stream, asks for in its query."""

    sla: Sla
    outputs: Sequence[str]
    options: Options


def parse_terms(query: Mapping[str, str], headers: Mapping[bytes, bytes]) -> Terms:
    for key in query:
        if key not in QUERY_KEYS:
            raise BadInput(f"Unknown parameter {key!r:.40}. Known: {', '.join(QUERY_KEYS)}.")
    return Terms(
        sla.parse_sla(query, headers, {}),
        query["outputs"].split(",") if query.get("outputs") else (),
        Options(
            whole_number("top_k", query["top_k"], 1) if "top_k" in query else None,
            _threshold(query["threshold"]) if "threshold" in query else None,
            query.get("prompt_name"),
        ),
    )


@lru_cache(maxsize=64)  # most callers send the same again and again
def terms_of(query: bytes, header: bytes | None) -> Terms:
    headers = {} if header is None else {b"x-deadline-ms": header}
    return parse_terms(sla.parse_query(query), headers)


class NativeCodec:
    _is_form_read = False
    _fields: _Payload  # its values are already written as JSON
    _large: Sequence[Piece] = ()  # the text for the GAP in `_fields`

    def __init__(self, terms: Terms | None = None, frame: int | None = None) -> None:
        """A stream gives its terms, and the number of the frame."""
        self._given_terms = terms
        self._frame = frame

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        self._terms = self._given_terms or terms_of(call.query, call.headers.get(b"x-deadline-ms"))
        spec, call.wants_items, call.options = call.deployment.spec, True, self._terms.options
        self._wanted = select_outputs(spec, self._terms.outputs)
        if body.startswith(native.FORM_START) and not self._is_form_read:
            self._is_form_read = True
            read = partial(native.read_form, call.headers.get(b"content-type", b""))
            return read, "thread" if len(body) > QUICK_BYTES else "here"
        is_slow = len(body) > QUICK_BYTES and _is_slow_to_parse(spec, body)
        # A small zip may expand a thousandfold.
        return native.read, place_for(body, is_slow or body.startswith(ZIP_MAGIC))

    def sla(self, call: Call, rest: None) -> Sla:
        """The query's SLA, with the model's default deadline so that it covers parsing too."""
        asked, default_ms = self._terms.sla, call.deployment.config.deadline_ms
        if default_ms and asked.deadline_ms is None:
            return structs.replace(asked, deadline_ms=default_ms)
        return asked

    def encode(self, call: Call, outputs: Tensors) -> Awaitable[None] | None:
        if call.items:
            return self._encode_items(call, call.items)
        if not is_small(outputs):
            return self._encode_large(call.hold, outputs)
        self._encode_small(outputs)
        return None

    def reply(self, call: Call, served: Served) -> Reply:
        answer: Prediction = {
            "model": call.record.model,
            "version": call.version,
            **self._fields,
            "served": served,
        }
        text = to_json_text(answer if self._frame is None else {"frame": self._frame, **answer})
        headers = JSON + served_headers(served)
        if self._large:
            return Reply(OK, headers, b"", filled(text, [self._large]))
        return Reply(OK, headers, text)

    def _encode_small(self, outputs: Tensors) -> None:
        found = {}
        for tensor in self._wanted:
            write = STRUCTURED.small if tensor.structured else plain_json
            found[tensor.name] = Raw(write(outputs[tensor.name]))
        self._fields = {"outputs": found}

    async def _encode_large(self, hold: Hold, outputs: Tensors) -> None:
        hold_outputs(hold, outputs.values())
        texts = ((t.name, json_tensor(outputs[t.name], _notation(t))) for t in self._wanted)
        self._fields, self._large = {"outputs": GAP}, await written(hold, json_object(texts))

    async def _encode_items(self, call: Call, items: ItemOutputs) -> None:
        hold, terms, outputs = call.hold, self._terms, items.outputs
        if not terms.outputs and (task := call.deployment.interpreter.task):
            made = items.results or map(partial(_result, task, terms.options), items.items, outputs)
            results = map(_result_json, items.items, made)
            if len(outputs) == 1:
                self._fields = {"results": [Raw(next(results))]}
            else:
                self._large = await written(hold, json_array(zip(results)))
                self._fields = {"results": GAP}
            return
        if len(outputs) > 1:
            # An entry for each item, so that texts of different lengths need no padding.
            hold_outputs(hold, (tensor for each in outputs for tensor in each.values()))
            entries = ((t.name, json_array(map(partial(_entry, t), outputs))) for t in self._wanted)
            self._fields, self._large = {"outputs": GAP}, await written(hold, json_object(entries))
        elif is_small(outputs[0]):
            self._encode_small(outputs[0])
        else:
            await self._encode_large(hold, outputs[0])
        if any(cuts := [item.truncated for item in items.items]):
            self._fields["truncated"] = cuts


def _is_slow_to_parse(spec: ModelSpec, body: bytes) -> bool:
    return native.needs_parsing(spec, body) and (body.startswith(NPY_MAGIC) or is_slow_json(body))


def _threshold(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise BadInput(f"threshold must be a number from 0 to 1, not {text!r:.40}.")


def _result(task: Task, options: Options, item: Prepared, outputs: Tensors) -> Result:
    return task.result(item, outputs, options)


def _result_json(item: Prepared, result: Result) -> bytes:
    if item.truncated:
        result["truncated"] = True
    return orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _entry(tensor: TensorSpec, outputs: Tensors) -> Iterator[bytes]:
    values = outputs[tensor.name]
    has_batch_axis = values.shape[:1] == (1,)
    return json_tensor(values[0, ...] if has_batch_axis else values, _notation(tensor))


def _notation(tensor: TensorSpec) -> Notation:
    return STRUCTURED if tensor.structured else PLAIN
