"""The answers of /v1/embeddings and of the rerank routes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from duolane.server.telemetry.record import Served

Index = Annotated[int, Meta(description="Its place in the request, from 0.")]
Truncated = Annotated[bool, Meta(description="Whether the text was cut to the model's limit.")]


class Usage(Struct):
    """The tokens of a request."""

    prompt_tokens: Annotated[int, Meta(description="Those that ran, special ones included.")]
    total_tokens: Annotated[int, Meta(description="The same.")]


class Embedding(Struct, omit_defaults=True):
    """One text's embedding."""

    object: Annotated[Literal["embedding"], Meta(description="What this is.")]
    index: Index
    embedding: Annotated[list[float] | str, Meta(description="As `encoding_format` asks.")]
    truncated: Truncated = False


class EmbeddingList(Struct):
    """The embeddings, in OpenAI's form."""

    object: Annotated[Literal["list"], Meta(description="What this is.")]
    data: Annotated[list[Embedding], Meta(description="In the order of `input`.")]
    model: Annotated[str, Meta(description="As the request named it.")]
    version: Annotated[int, Meta(description="The version that answered.")]
    usage: Annotated[Usage, Meta(description="The tokens that ran.")]
    served: Annotated[Served, Meta(description="How the request was served.")]


class Document(Struct):
    """A document, as it was ranked."""

    text: Annotated[str, Meta(description="The text that was ranked.")]


class Ranked(Struct, omit_defaults=True):
    """One document's place in the ranking."""

    index: Index
    relevance_score: Annotated[float, Meta(description="From 0 to 1.")]
    document: Annotated[Document | None, Meta(description="With `return_documents`.")] = None
    truncated: Truncated = False


class Ranking(Struct):
    """The documents in the order of their relevance."""

    id: Annotated[str, Meta(description="The request's, as in X-Request-Id.")]
    results: Annotated[list[Ranked], Meta(description="Best first.")]
    model: Annotated[str, Meta(description="As the request named it.")]
    version: Annotated[int, Meta(description="The version that answered.")]
    usage: Annotated[Usage, Meta(description="The tokens that ran.")]
    served: Annotated[Served, Meta(description="How the request was served.")]
