"""The scheduler's verdicts, as errors that tell a caller what to do."""

from duolane.models.errors import DeadlineExceeded, DeadlineTooTight, DuolaneError, Overloaded
from duolane.server.scheduling.messages import Admitted, OverloadCause, Refused, Request, TooTight
from duolane.server.scheduling.sequences import Shortage, TokenSequence, Unpromised


class QueueTimeout(DeadlineExceeded):
    pass


def as_ms(ns: int) -> float:
    return round(ns / 1e6, 3)


def expiry(request: Request, admitted: Admitted, arrived_ns: int, now_ns: int) -> DeadlineExceeded:
    predicted_ms = as_ms(admitted.finish_ns - arrived_ns)
    return DeadlineExceeded(
        f"The request was expected to take {predicted_ms} ms, but the work ahead of it ran slowly, "
        f"and after {as_ms(now_ns - arrived_ns)} ms it could no longer meet its deadline of "
        f"{as_ms(request.allowed_ns):g} ms. Send it again, or set on_miss=run.",
        predicted_ms=predicted_ms,
    )


def queue_timeout(request: Request) -> QueueTimeout:
    return QueueTimeout(
        f"Request timeout expired: it waited {as_ms(request.queue_timeout_ns):g} ms behind other "
        "work, which is the model's queue_timeout_ms. Send it again, or set on_miss=run."
    )


def refusal(refused: Refused, request: Request, arrived_ns: int) -> DuolaneError:
    deadline_ms = as_ms(request.allowed_ns)
    if isinstance(refused, TooTight):
        lanes = f"The {request.mode} lane cannot" if request.mode else "No lane can"
        fastest_ms = as_ms(refused.fastest_ns)
        return DeadlineTooTight(
            f"{lanes} answer within {deadline_ms:g} ms, even when idle: the fastest on offer is "
            f"{fastest_ms} ms. Allow more time, or set on_miss=run.",
            fastest_ms=fastest_ms,
        )
    return Overloaded(
        _OVERLOAD_CAUSES[refused.cause].format(deadline_ms, as_ms(refused.run_ns)),
        predicted_ms=as_ms(refused.finish_ns - arrived_ns),
        retry_after_ms=as_ms(refused.retry_after_ns),
    )


def failed_trial(request: Request, admitted: Admitted, arrived_ns: int) -> Overloaded:
    return Overloaded(
        f"The model's time for such an input was not known for sure, so it was tried, and "
        f"{as_ms(request.allowed_ns):g} ms were not enough. Retry, or allow more time.",
        predicted_ms=as_ms(admitted.finish_ns - arrived_ns),
        retry_after_ms=as_ms(admitted.route.costs.usual_ns(request.size)),
    )


def broken_promise(refused: Unpromised, sequence: TokenSequence) -> DuolaneError:
    is_first = refused.shortage == "first_token"
    asked_ms = as_ms(sequence.first_token_ns if is_first else sequence.per_token_ns)
    if fastest_ms := as_ms(refused.fastest_ns):
        what = "the first token within" if is_first else "a token every"
        return DeadlineTooTight(
            f"Even an idle server cannot promise {what} {asked_ms:g} ms for a prompt and an answer "
            f"of this length: the best on offer is {fastest_ms} ms. Allow more time, or set "
            "on_miss=run.",
            fastest_ms=fastest_ms,
        )
    predicted = {"predicted_ms": as_ms(refused.predicted_ns)} if is_first else {}
    message = _SHORTAGES[refused.shortage].format(asked_ms)
    return Overloaded(message, retry_after_ms=as_ms(refused.retry_after_ns), **predicted)


_SHORTAGES: dict[Shortage, str] = {
    "first_token": "The work already promised leaves no room for a first token within {:g} ms. "
    "Retry later.",
    "per_token": "The work already promised leaves no room for a token every {:g} ms. Retry later.",
    "others": "This generation would break promises that have been made to others. Retry later.",
    "cache": "The model's KV cache has no room for the prompt and max_tokens just now, or this "
    "caller holds its share of it. Retry later, or lower max_tokens.",
    "streams": "The model has as many generations under way as it takes, or this caller has its "
    "share of them. Retry later.",
}

# {0} is the deadline and {1} the run time, in ms.
_OVERLOAD_CAUSES: dict[OverloadCause, str] = {
    "backlog": "The work already promised leaves no room to answer within {0:g} ms. Retry later.",
    "slow": "The run takes {1:g} ms just now, so with decoding and encoding, {0:g} ms is too "
    "short. It has been faster before. Retry, or allow more time.",
    "delayed": "Receiving and decoding the request left too little of its {0:g} ms for a run of "
    "{1:g} ms. Retry, or allow more time.",
    "timing": "The server is timing a model, which leaves no room within {0:g} ms. Retry.",
    "unmeasured": "The run is expected to take {1:g} ms, too long for {0:g} ms, but the machine "
    "has been too busy to time it well. Retry later, or allow more time.",
    "queue_full": "The queue is full (--max-queue, --max-queue-mib). Retry later.",
    "priority": "A request of higher priority needed this one's place. Retry later.",
}
