"""The bodies of /v1/chat/completions and /v1/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, structs

from duolane.models.errors import BadInput
from duolane.models.json_text import parse_json
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.inference.prompt import Chat, Prompt
from duolane.server.protocols.openai.body import Count, RoutedRequest, convert, said

MOST_MESSAGES = 4096
MOST_ALTERNATIVES = 20

Alternatives = Annotated[int, Meta(ge=0, le=MOST_ALTERNATIVES)]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Stop = Annotated[str, Meta(max_length=256)]

# What is not supported, with the values that ask for nothing. Clients send those unasked.
NEUTRAL: Mapping[str, Sequence[object]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p"), (0,)),
    **dict.fromkeys(("echo", "store", "include_obfuscation"), (False,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logit_bias", "metadata"), ({},)),
    "parallel_tool_calls": (True, False),  # without tools, neither means anything
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "suffix": ("",),
    "top_k": (0, -1),
}


class StreamOptions(Struct):
    """What a stream has besides the text."""

    include_usage: Annotated[bool, said("Adds a last chunk with `usage`, and no choices.")] = False


class TextPart(Struct):
    """A part of a message."""

    type: Annotated[Literal["text"], said("Only texts are supported.")]
    text: Annotated[str, said("A line break comes between two parts.")]


class ChatMessage(Struct):
    """One turn of a chat."""

    role: Annotated[
        Literal["system", "developer", "user", "assistant"], said("`developer` is `system`.")
    ]
    content: Annotated[str | list[TextPart], said("A text, or its parts.")]
    name: Annotated[str | None, said("The speaker's, for a template that shows it.")] = None


class GenerationRequest(RoutedRequest, kw_only=True):
    max_tokens: Annotated[
        Count | None, said("The most tokens in the answer. By default, the model's limit.")
    ] = None
    temperature: Annotated[
        float, Meta(ge=0, le=2, description="0 always takes the likeliest token.")
    ] = 1
    top_p: Annotated[
        float, Meta(ge=0, le=1, description="Draws from the likeliest tokens that add up to this.")
    ] = 1
    seed: Annotated[int | None, said("The same seed draws the same random numbers.")] = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=16)],
        said("The answer ends before the first of these texts."),
    ] = ""
    ignore_eos: Annotated[bool, said("Goes on past the model's end tokens.")] = False
    stream: Annotated[bool, said("Sends the answer as it is made, as server-sent events.")] = False
    stream_options: Annotated[StreamOptions | None, said("Only for a stream.")] = None
    first_token_ms: Annotated[
        float | None, said("Time allowed from the first byte to the first token. 0 is any.")
    ] = None
    per_token_ms: Annotated[
        float | None, said("The longest gap allowed between two tokens. 0 is any.")
    ] = None
    user: Annotated[str | None, said("Ignored.")] = None


class ChatRequest(GenerationRequest, kw_only=True):
    """A chat to go on with, in OpenAI's form."""

    messages: Annotated[
        list[ChatMessage], Meta(min_length=1, description="The chat so far, oldest first.")
    ]
    max_completion_tokens: Annotated[Count | None, said("The same as `max_tokens`.")] = None
    logprobs: Annotated[bool, said("Gives each token's log-probability.")] = False
    top_logprobs: Annotated[Alternatives, said("And those of so many likeliest tokens.")] = 0


class CompletionRequest(GenerationRequest, kw_only=True):
    """A text to go on with, in OpenAI's form."""

    prompt: Annotated[
        str | list[str | TokenId | list[TokenId]],
        said("A text or the model's own token ids, or a list of one of those."),
    ]
    logprobs: Annotated[
        Alternatives | None,
        said("Gives each token's log-probability, and those of so many likeliest tokens."),
    ] = None


Request = TypeVar("Request", bound=GenerationRequest)


def parse_chat(body: bytes, limits: BodyLimits) -> tuple[ChatRequest, Prompt]:
    fields = _fields(body, limits, ChatRequest)
    if isinstance(messages := fields.get("messages"), list):
        if len(messages) > MOST_MESSAGES:
            raise BadInput(f"There are {len(messages)} `messages`, and {MOST_MESSAGES} may be.")
        fields["messages"] = [_message(each, f"messages[{i}]") for i, each in enumerate(messages)]
    request = convert(fields, ChatRequest)
    if request.top_logprobs and not request.logprobs:
        raise BadInput("`top_logprobs` needs `logprobs` to be true.")
    chat = Chat(list(map(_for_the_template, request.messages)))
    max_tokens = min(
        filter(None, (request.max_tokens, request.max_completion_tokens)), default=None
    )
    alternatives = request.top_logprobs if request.logprobs else None
    return structs.replace(request, messages=[]), _prompt(request, chat, max_tokens, alternatives)


def parse_completion(body: bytes, limits: BodyLimits) -> tuple[CompletionRequest, Prompt]:
    fields = _fields(body, limits, CompletionRequest)
    if fields.get("logprobs") is False:  # as a client of the chat route would say it
        del fields["logprobs"]
    request = convert(fields, CompletionRequest)
    source: Any = request.prompt
    if source == []:
        raise BadInput("`prompt` is an empty list.")
    if isinstance(source, list) and set(map(type, source)) != {int}:
        if len(source) > 1 or source == [[]]:
            raise BadInput("`prompt` must be one text or one list of ids. Send each in a request.")
        [source] = source
    prompt = _prompt(request, source, request.max_tokens, request.logprobs)
    return structs.replace(request, prompt=""), prompt


def _fields(body: bytes, limits: BodyLimits, kind: type[Request]) -> dict[str, Any]:
    limits.check_json(body)
    if not isinstance(document := parse_json(body), dict):
        raise BadInput("The body must be a JSON object.")
    fields = _supported(document, kind, "")
    if isinstance(options := fields.get("stream_options"), dict):
        fields["stream_options"] = _supported(options, StreamOptions, "stream_options.")
    return fields


def _supported(given: dict[str, Any], kind: type[Struct], place: str) -> dict[str, Any]:
    """Leave out what asks for nothing, and refuse by name what `kind` does not have."""
    known = kind.__struct_fields__
    for key, value in given.items():
        if not (key in known or value is None or value in NEUTRAL.get(key, ())):
            name = f"{place}{key:.60}"
            advice = "Leave it out." if key in NEUTRAL else f"Known: {', '.join(known)}."
            raise BadInput(f"The field {name!r} is not supported. {advice}")
    return {key: value for key, value in given.items() if key in known and value is not None}


def _message(given: Any, place: str) -> Any:
    if not isinstance(given, dict):
        return given  # for `convert` to refuse
    message = _supported(given, ChatMessage, f"{place}.")
    for part in content if isinstance(content := message.get("content"), list) else ():
        if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
            raise BadInput(f"`{place}` has a part of type {kind!r:.40}. Only text is supported.")
    return message


def _for_the_template(message: ChatMessage) -> dict[str, str]:
    content = message.content
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
    } | ({"name": message.name} if message.name else {})


def _prompt(
    request: GenerationRequest,
    source: Chat | str | list[int],
    max_tokens: int | None,
    alternatives: int | None,
) -> Prompt:
    stop = [request.stop] if isinstance(request.stop, str) else request.stop
    return Prompt(
        source=source,
        max_tokens=max_tokens,
        stop=list(filter(None, stop)),
        ignores_end_tokens=request.ignore_eos,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=None if request.seed is None else request.seed % 2**64,
        alternatives=alternatives,
    )
