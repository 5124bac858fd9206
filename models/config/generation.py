"""The config of a model that generates text."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from duolane.models.config.section import Section

LONGEST_CONTEXT = 1 << 20

_Milliseconds = Annotated[float, Field(ge=0, le=1e9)]


class GenerateConfig(Section):
    """How a decoder-only model generates text. It needs a tokenizer."""

    context: Annotated[int, Field(gt=1, le=LONGEST_CONTEXT)] = Field(
        default=0,  # a config may be read before the files that fill it in
        description="The most tokens in a prompt and its answer together. It is needed unless the "
        "model's own files give it.",
    )
    end_tokens: tuple[NonNegativeInt, ...] = Field(
        default=(), description="The ids of the tokens that end an answer."
    )
    chat_template: str | None = Field(
        default=None,
        description="The Jinja template that makes a prompt of messages. Without it, the model "
        "takes only plain completions.",
    )
    template_tokens: dict[str, str] = Field(
        default_factory=dict,
        description="The special tokens that the template names, such as `bos_token`.",
    )
    max_tokens: PositiveInt = Field(
        default=1024, description="The most tokens in an answer, for requests that do not say."
    )
    first_token_ms: _Milliseconds = Field(
        default=0, description="The time to the first token, for requests that give none. 0 is any."
    )
    per_token_ms: _Milliseconds = Field(
        default=0,
        description="The longest gap between two tokens, for requests that give none. 0 is any.",
    )
    cache_tokens: PositiveInt | None = Field(
        default=None,
        description="The size of the KV cache that all requests share. Without it, up to 1 GiB.",
    )
