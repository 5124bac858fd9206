"""The answers of /v1/chat/completions and /v1/completions, whole and in chunks."""

from typing import Annotated, Literal

from msgspec import Struct

from duolane.server.protocols.openai.body import said
from duolane.server.telemetry.generated import GenerationServed

FinishReason = Literal["stop", "length"]

Index = Annotated[int, said("Always 0.")]
Finish = Annotated[
    FinishReason | None,
    said("`length` for `max_tokens` or the deadline. In a stream it is null until the end."),
]


class PromptDetails(Struct):
    """More about a prompt's tokens."""

    cached_tokens: Annotated[int, said("Those that an earlier request of this key had computed.")]


class GenerationUsage(Struct):
    """The tokens of a generation."""

    prompt_tokens: Annotated[int, said("Those of the chat template included.")]
    completion_tokens: Annotated[int, said("An end token and a stop string included.")]
    total_tokens: Annotated[int, said("Their sum.")]
    prompt_tokens_details: Annotated[PromptDetails, said("How much of the prompt was cached.")]


class Alternative(Struct):
    """A token, and how likely it was."""

    token: Annotated[str, said("Its text, with any part of a character as `\\xNN`.")]
    logprob: Annotated[float, said("By the model alone, before `temperature` and `top_p`.")]
    bytes: Annotated[list[int], said("Its UTF-8.")]


class TokenLogprob(Alternative):
    """A token of the answer, and how likely it was."""

    top_logprobs: Annotated[list[Alternative], said("The likeliest in its place, best first.")]


class ChatLogprobs(Struct):
    """How likely the tokens of a message were."""

    content: Annotated[list[TokenLogprob], said("One for each token.")]


class CompletionLogprobs(Struct):
    """How likely the tokens of a text were. Each list has an entry for each token."""

    tokens: Annotated[list[str], said("Its text, with any part of a character as `\\xNN`.")]
    token_logprobs: Annotated[list[float], said("Before `temperature` and `top_p`.")]
    top_logprobs: Annotated[list[dict[str, float]], said("The likeliest in its place, and itself.")]
    text_offset: Annotated[list[int], said("Where it begins in the whole answer, in characters.")]


class AssistantMessage(Struct, omit_defaults=True):
    """What the model said."""

    content: Annotated[str, said("Its text, or in a stream the next part of that.")]
    role: Annotated[Literal["assistant"] | None, said("In a stream, only the first has it.")] = None


class ChatChoice(Struct):
    """A chat's answer."""

    index: Index
    message: Annotated[AssistantMessage, said("The answer.")]
    logprobs: Annotated[ChatLogprobs | None, said("With `logprobs`.")]
    finish_reason: Finish


class ChatChunkChoice(Struct):
    """A part of a chat's answer."""

    index: Index
    delta: Annotated[AssistantMessage, said("What is new.")]
    logprobs: Annotated[ChatLogprobs | None, said("With `logprobs`.")]
    finish_reason: Finish


class CompletionChoice(Struct):
    """How a text goes on."""

    index: Index
    text: Annotated[str, said("The answer, or in a stream its next part.")]
    logprobs: Annotated[CompletionLogprobs | None, said("With `logprobs`.")]
    finish_reason: Finish


class Envelope(Struct, kw_only=True, omit_defaults=True):
    """What every answer and every chunk has around its choices."""

    id: Annotated[str, said("The request's, as in X-Request-Id, after a prefix.")]
    object: Annotated[str, said("What this is.")]
    created: Annotated[int, said("When it was admitted, in seconds since 1970.")]
    model: Annotated[str, said("As the request named it.")]
    version: Annotated[int, said("The version that answered.")]
    usage: Annotated[
        GenerationUsage | None, said("In a stream, only in the chunk of `include_usage`.")
    ] = None
    served: Annotated[GenerationServed | None, said("In a stream, only at the end.")] = None


class ChatCompletion(Envelope, kw_only=True):
    """A chat's whole answer, in OpenAI's form."""

    choices: Annotated[list[ChatChoice], said("Always one.")]


class ChatCompletionChunk(Envelope, kw_only=True):
    """The data of one event in a chat's stream."""

    choices: Annotated[list[ChatChunkChoice], said("One, or none in the chunk with `usage`.")]


class TextCompletion(Envelope, kw_only=True):
    """A completion in OpenAI's form: the whole answer, or the data of one event in a stream."""

    choices: Annotated[list[CompletionChoice], said("One, or none in the chunk with `usage`.")]
