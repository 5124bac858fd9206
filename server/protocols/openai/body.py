"""The bodies of /v1/embeddings and of the rerank routes."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json
from duolane.models.processing.media import MOST_ITEMS, Pairs, Texts, TokenIds
from duolane.server.inference.body_limits import BodyLimits

Count = Annotated[int, Meta(ge=1)]


def said(description: str) -> Meta:
    return Meta(description=description)


class RoutedRequest(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    model: Annotated[str, said("A name, or `name:version` or `name:alias`.")]
    deadline_ms: Annotated[float | None, said("Time allowed from the first byte.")] = None
    mode: Annotated[Literal["auto", "latency", "throughput"] | None, said("Pins a lane.")] = None
    on_miss: Annotated[
        Literal["reject", "run"] | None, said("`run` answers late rather than refuse.")
    ] = None
    priority: Annotated[int | None, said("1 is the most urgent. 0 is refused first.")] = None
    precision: Annotated[
        Literal["auto", "fp32", "fp16", "int8"] | None, said("A quantized variant to run.")
    ] = None


class EmbeddingRequest(RoutedRequest, kw_only=True):
    """Texts to embed, in OpenAI's form."""

    input: Annotated[
        str | list[str | int | list[int]],
        said("A text or a list of texts; or the model's own token ids, or a list of such lists."),
    ]
    encoding_format: Annotated[
        Literal["float", "base64"] | None, said("`base64` is of little-endian 32-bit floats.")
    ] = None
    dimensions: Annotated[
        Count | None, said("Keeps this many values, before the model's normalizing.")
    ] = None
    prompt_name: Annotated[str | None, said("One of the config's `text.prompts`.")] = None
    user: Annotated[str | None, said("Ignored.")] = None


class RerankRequest(RoutedRequest, kw_only=True):
    """A query and documents to rank, in the form of Cohere and Jina."""

    query: Annotated[str, said("What the documents should answer.")]
    documents: Annotated[list[str | dict[str, Any]], said("Texts, or objects with `text`.")]
    top_n: Annotated[Count | None, said("How many results to give. By default, all.")] = None
    return_documents: Annotated[bool | None, said("Gives each result its `document`.")] = None
    rank_fields: Annotated[
        list[str] | None, said("The keys of an object to rank it by, in place of `text`.")
    ] = None
    max_tokens_per_doc: Annotated[Count | None, said("Cuts each document to this length.")] = None
    max_chunks_per_doc: Annotated[
        Literal[1] | None, said("Only 1: a long document is cut, and not ranked in parts.")
    ] = None


Request = TypeVar("Request", bound=RoutedRequest)


def parse_embedding(body: bytes, limits: BodyLimits) -> tuple[EmbeddingRequest, Texts | TokenIds]:
    request = _parse(body, limits, EmbeddingRequest)
    items: list[Any] = [request.input] if isinstance(request.input, str) else request.input
    if len(kinds := set(map(type, items))) > 1:
        raise BadInput("`input` mixes texts, ids and lists of ids. Send one kind.")
    items = [items] if kinds == {int} else items
    _check_count("input", len(items))
    return structs.replace(request, input=""), Texts(items) if kinds == {str} else TokenIds(items)


def parse_rerank(body: bytes, limits: BodyLimits) -> tuple[RerankRequest, Pairs]:
    request = _parse(body, limits, RerankRequest)
    query, documents = request.query, request.documents
    _check_count("documents", len(documents))
    if len(query) * len(documents) > limits.body_bytes:
        raise BadInput(
            f"The query, once for each document, is over {limits.body_bytes >> 20} MiB "
            "(--max-body-mib). Send a shorter one."
        )
    fields = list(dict.fromkeys(request.rank_fields or ["text"]))
    pairs = [(query, _text_of(document, i, fields)) for i, document in enumerate(documents)]
    try:  # a long document's end is never tokenized, but may be returned
        for _, text in pairs if request.return_documents else ():
            text.encode()
    except UnicodeError as error:
        raise BadInput("A document has half of a surrogate pair, so it is not Unicode.") from error
    return structs.replace(request, query="", documents=[], rank_fields=None), Pairs(pairs)


def _parse(body: bytes, limits: BodyLimits, kind: type[Request]) -> Request:
    limits.check_json(body)
    return convert(parse_json(body), kind)


def convert(document: object, kind: type[Request]) -> Request:
    try:
        return msgspec.convert(document, kind, strict=False)  # so 4.0 may be a count
    except (msgspec.ValidationError, UnicodeError) as error:
        known = f" Known: {', '.join(kind.__struct_fields__)}." if "unknown" in str(error) else ""
        raise BadInput(f"The body is not valid: {error!s:.200}.{known}") from error


def _check_count(field: str, count: int) -> None:
    """Not `TooLarge`, since these clients have no exception for a 413."""
    if not count:
        raise BadInput(f"`{field}` is an empty list.")
    if count > MOST_ITEMS:
        raise BadInput(
            f"`{field}` has {count} entries, and a request takes {MOST_ITEMS} at most. Send them "
            "in several."
        )


def _text_of(document: str | dict[str, Any], index: int, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for field in fields:
        if not isinstance(document.get(field), str):
            raise BadInput(f"`documents[{index}]` has no string under {field!r:.40}.")
    return "\n".join(document[field] for field in fields)
