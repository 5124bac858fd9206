"""What the record of a generation says: its pace beside its promises."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

EndedBy: TypeAlias = Literal["end_token", "stop", "max_tokens", "deadline", "client"]


def _said(description: str) -> Meta:
    return Meta(description=description)


class GenerationServed(Struct, omit_defaults=True, kw_only=True, gc=False):
    """How a generation was served, as its answer or its last chunk tells it."""

    mode: Annotated[str, _said("The lane, which for a generation is `throughput`.")]
    backend: Annotated[str, _said("The engine that ran it: `opencl` or `onnxruntime`.")]
    device: Annotated[str, _said("The name of the device.")]
    precision: Annotated[str, _said("That of the model or variant that ran.")]
    batch_size: Annotated[int, _said("The generations in the largest step that it was in.")]
    replica: Annotated[str, _said("The host name of the server that answered.")]
    ended_by: Annotated[
        EndedBy,
        _said(
            "The model's `end_token`, a `stop` string, `max_tokens` or the `deadline`. In the log "
            "it may be a `client` that left."
        ),
    ]
    prompt_tokens: Annotated[int, _said("As in `usage`.")]
    cached_tokens: Annotated[int, _said("Those of the prompt that were computed already.")]
    completion_tokens: Annotated[int, _said("As in `usage`.")]

    first_token_ms: Annotated[float, _said("The promise for the first token, or 0 for none.")]
    time_to_first_token_ms: Annotated[
        float, _said("From the request's first byte to its first token, or to its end without one.")
    ]
    first_token_met: Annotated[bool, _said("Whether that was kept. True without a promise.")]
    per_token_ms: Annotated[float, _said("The promise for each later token, or 0 for none.")]
    longest_gap_ms: Annotated[float, _said("The longest wait for a token after the first.")]
    per_token_met: Annotated[bool, _said("Whether that was kept. True without a promise.")]
    deadline_ms: Annotated[float, _said("The deadline for the whole answer, or 0 for none.")]
    total_ms: Annotated[float, _said("From the request's first byte to the answer's end.")]
    deadline_met: Annotated[
        bool, _said("Whether the whole answer was made in time. False if the deadline ended it.")
    ]

    receive_ms: Annotated[float, _said("From the request's first byte to its last.")]
    preprocess_ms: Annotated[float, _said("Parsing, the chat template and tokenizing.")]
    queue_ms: Annotated[float, _said("Waiting for its first step, and for any loading.")]
    prefill_ms: Annotated[float, _said("From its first step to its first token.")]
    decode_ms: Annotated[float, _said("From its first token to its end.")]

    fallback: Annotated[str | None, _said("Why ONNX Runtime stood in for our engine, if so.")] = (
        None
    )
    miss_cause: Annotated[
        str | None,
        _said(
            "Only if a promise was missed: `slow_first_token`, `long_gap`, or `past_deadline` "
            "for an answer that went on beyond its deadline."
        ),
    ] = None

    @property
    def stages_ms(self) -> dict[str, float]:
        """In order. Together they are `total_ms`."""
        return {
            "receive": self.receive_ms,
            "preprocess": self.preprocess_ms,
            "queue": self.queue_ms,
            "prefill": self.prefill_ms,
            "decode": self.decode_ms,
        }
