"""The answers of /v1/embeddings and of the rerank routes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from duolane.server.telemetry.record import Served

Index = Annotated[int, Meta(description="Its place in the request, from 0.")]
Truncated = Annotated[bool, Meta(description="Whether the text was cut to the model's limit.")]


class Usage(Struct):
    prompt_tokens: Annotated[int, Meta(description="Those that ran, special ones included.")]
    total_tokens: Annotated[int, Meta(description="The same.")]


class Embedding(Struct, omit_defaults=True):
    object: Literal["embedding"]
    index: Index
    embedding: Annotated[list[float] | str, Meta(description="As `encoding_format` asks.")]
    truncated: Truncated = False


class EmbeddingList(Struct):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    version: int
    usage: Usage
    served: Served


class Document(Struct):
    text: Annotated[str, Meta(description="The text that was ranked.")]


class Ranked(Struct, omit_defaults=True):
    index: Index
    relevance_score: Annotated[float, Meta(description="From 0 to 1.")]
    document: Document | None = None
    truncated: Truncated = False


class Ranking(Struct):
    id: Annotated[str, Meta(description="The request's, as in X-Request-Id.")]
    results: Annotated[list[Ranked], Meta(description="Best first.")]
    model: str
    version: int
    usage: Usage
    served: Served
