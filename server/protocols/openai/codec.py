"""POST /v1/embeddings, /v1/rerank and /v2/rerank."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import Any, Generic, cast

import orjson
from msgspec import Raw, Struct

from duolane.models.errors import BadInput, NotFound
from duolane.models.names import check_name
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.media import Options, Pairs
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.spec import Tensors
from duolane.server.inference.body_process import Inputs, Parse, Read
from duolane.server.inference.body_reader import QUICK_BYTES, is_slow_json
from duolane.server.inference.call import Call, Place
from duolane.server.inference.preprocessing import ItemOutputs
from duolane.server.protocols import sla
from duolane.server.protocols.encoding import (
    GAP,
    filled,
    json_array,
    served_headers,
    to_json_text,
    written,
)
from duolane.server.protocols.openai import answers
from duolane.server.protocols.openai.body import (
    EmbeddingRequest,
    Request,
    RerankRequest,
    parse_embedding,
    parse_rerank,
)
from duolane.server.scheduling.messages import Sla
from duolane.server.telemetry.record import Served
from duolane.server.transport.buffers import Piece
from duolane.server.transport.status import JSON, OK, Reply


def split_model(text: str) -> tuple[str, str | None]:
    """A name and its version, from `name` or `name:version-or-alias`."""
    name, _, version = text.partition(":")
    try:
        check_name(name)
    except BadInput as error:  # as for a hub's owner/name
        raise NotFound(f"There is no model {name!r:.150}. See GET /v1/models.") from error
    return name, version or None


class RoutedCodec(Generic[Request]):
    """Reads a request whose body has its model and its SLA."""

    _request: Request
    _parse: Parse

    def parser(self, body: bytes) -> tuple[Parse, Place]:
        is_slow = len(body) > QUICK_BYTES and is_slow_json(body)
        return self._parse, "process" if is_slow else "here"

    def route(self, rest: Request, inputs: Inputs) -> tuple[str, str | None]:
        self._request, self._inputs = rest, inputs
        return split_model(rest.model)

    def sla(self, call: Call, rest: Request | None) -> Sla:
        fields = {key: value for key in sla.KEYS if (value := getattr(rest, key, None)) is not None}
        return sla.sla_of(call.query, call.headers, fields)


class _ListCodec(RoutedCodec[Request], ABC):
    """For an answer that has an entry for each text."""

    _entries: Sequence[Piece] = ()

    def reader(self, call: Call, body: bytes) -> tuple[Read, Place]:
        call.wants_items, call.options = True, self._begin(call)
        return lambda *_: (self._request, self._inputs), "here"

    def encode(self, call: Call, outputs: Tensors) -> Awaitable[None]:
        assert call.items
        return self._write(call, call.items)

    def reply(self, call: Call, served: Served) -> Reply:
        usage = answers.Usage(self._tokens, self._tokens)
        text = to_json_text(self._answer(call, usage, served))
        return Reply(OK, JSON + served_headers(served), b"", filled(text, [self._entries]))

    async def _write(self, call: Call, items: ItemOutputs) -> None:
        self._tokens = sum(item.tokens for item in items.items)
        texts = map(to_json_text, self._list(call.options, items))
        self._entries = await written(call.hold, json_array(zip(texts)))

    @abstractmethod
    def _begin(self, call: Call) -> Options:
        """Raises BadInput if the model cannot do what is asked."""

    @abstractmethod
    def _list(self, options: Options, items: ItemOutputs) -> Iterable[Struct]: ...

    @abstractmethod
    def _answer(self, call: Call, usage: answers.Usage, served: Served) -> Struct:
        """With GAP in place of the entries."""


class EmbeddingCodec(_ListCodec[EmbeddingRequest]):
    _parse = staticmethod(parse_embedding)

    def _begin(self, call: Call) -> Options:
        interpreter, request = call.deployment.interpreter, self._request
        if not (isinstance(interpreter.task, Embedder) and interpreter.texts):
            raise other_task(call, "embed texts", "text.pooling")
        self._embedder = interpreter.task
        self._embedder.check_dimensions(request.dimensions)
        return Options(prompt_name=request.prompt_name, dimensions=request.dimensions)

    def _list(self, options: Options, items: ItemOutputs) -> Iterator[answers.Embedding]:
        for index, (item, outputs) in enumerate(zip(items.items, items.outputs, strict=True)):
            vector = self._embedder.embed(item, outputs, options)
            values: Any
            if self._request.encoding_format == "base64":
                values = base64.b64encode(vector.astype("<f4").tobytes()).decode()
            else:
                values = Raw(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
            yield answers.Embedding("embedding", index, values, item.truncated)

    def _answer(self, call: Call, usage: answers.Usage, served: Served) -> answers.EmbeddingList:
        model = self._request.model
        return answers.EmbeddingList("list", cast(Any, GAP), model, call.version, usage, served)


class RerankCodec(_ListCodec[RerankRequest]):
    _parse = staticmethod(parse_rerank)

    def _begin(self, call: Call) -> Options:
        if not (ranker := call.deployment.interpreter.ranker):
            raise other_task(call, "give one score for a pair of texts", "one label")
        self._ranker = ranker
        return Options(max_second_tokens=self._request.max_tokens_per_doc)

    def _list(self, options: Options, items: ItemOutputs) -> Iterator[answers.Ranked]:
        assert isinstance(self._inputs, Pairs)
        for index, score in self._ranker.rank(items.outputs)[: self._request.top_n]:
            text = self._inputs.items[index][1]
            document = answers.Document(text) if self._request.return_documents else None
            yield answers.Ranked(index, score, document, items.items[index].truncated)

    def _answer(self, call: Call, usage: answers.Usage, served: Served) -> answers.Ranking:
        id, model = call.record.id, self._request.model
        return answers.Ranking(id, cast(Any, GAP), model, call.version, usage, served)


def other_task(call: Call, wanted: str, setting: str) -> BadInput:
    name, doing = call.record.model, _describe(call.deployment.interpreter)
    advice = doing or (
        f"Its config names no task: it needs a tokenizer and {setting}. Tensors go to /predict."
    )
    return BadInput(f"The model {name!r} does not {wanted}. {advice}")


def _describe(interpreter: Interpreter) -> str | None:
    if interpreter.language:
        return "It generates text: send it to /v1/chat/completions or /v1/completions."
    if not interpreter.task:
        return None
    of = "pictures" if interpreter.images else "texts" if interpreter.texts else "tensors"
    return f"Its task is {interpreter.task.name}, of {of}: see /predict in /docs."
