"""What a loaded version can promise, by the costs that the scheduler itself uses."""

from collections.abc import Sequence

from msgspec import Struct

from duolane.server.deployments.loaded_model import Deployment
from duolane.server.execution.refusals import as_ms
from duolane.server.scheduling.messages import Mode, Route
from duolane.server.scheduling.policy import tight_below_ns


class Costs(Struct, frozen=True):
    """Of one request, on an idle server."""

    run_ms: dict[Mode, float]
    fastest_ms: float  # a shorter deadline is refused, and decoding comes on top
    tight_below_ms: float | None  # a shorter one asks for the latency lane


class GenerationOffer(Struct, frozen=True):
    """The defaults of a model that generates text."""

    chats: bool
    max_tokens: int
    first_token_ms: float
    per_token_ms: float


class Offer(Struct, frozen=True):
    takes_pictures: bool
    takes_text: bool
    task: str | None
    reranks: bool
    prompt_names: list[str]
    shapes: dict[str, tuple[int, ...]]  # those that `costs` are for
    costs: Costs | None  # None if no input could be made up to time it with
    generates: GenerationOffer | None


def costs_of(routes: Sequence[Route], rows: int = 1) -> Costs:
    run_ms: dict[Mode, float] = {}
    for route in routes:
        run_ms.setdefault(route.worker.mode, as_ms(route.costs.profiled_ns(rows)))
    batched = next((route for route in routes if route.worker.mode == "throughput"), None)
    return Costs(
        run_ms,
        as_ms(min(route.costs.fastest_ns(rows) for route in routes)),
        as_ms(round(tight_below_ns(batched, rows))) if batched else None,
    )


def offer_of(deployment: Deployment) -> Offer:
    interpreter, signature = (
        deployment.interpreter,
        next(iter(deployment.model.facts.samples), None),
    )
    names = [tensor.name for tensor in deployment.spec.inputs]
    generates = None
    if g := deployment.config.generate:
        generates = GenerationOffer(
            bool(g.chat_template), g.max_tokens, g.first_token_ms, g.per_token_ms
        )
    return Offer(
        generates=generates,
        takes_pictures=interpreter.images is not None,
        takes_text=interpreter.texts is not None,
        task=interpreter.task.name if interpreter.task else None,
        reranks=interpreter.ranker is not None,
        prompt_names=list(text.prompts) if (text := deployment.config.text) else [],
        shapes=dict(zip(names, signature or (), strict=False)),
        costs=None
        if signature is None
        else costs_of(
            deployment.model.routes.for_shape(signature, deployment.config.max_batch).targets
        ),
    )
