"""What a loaded version can promise, by the costs that the scheduler itself uses."""

from collections.abc import Sequence

from msgspec import Struct

from duolane.models.spec import Shape
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import BoundPipeline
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
    is_pipeline: bool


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
    interpreter = deployment.interpreter
    shapes, costs = (
        _of_steps(deployment) if isinstance(deployment, BoundPipeline) else _timed(deployment)
    )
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
        shapes=shapes,
        costs=costs,
        is_pipeline=deployment.own_model is None,
    )


def _timed(deployment: Deployment) -> tuple[dict[str, Shape], Costs | None]:
    """The shapes that a model was timed with, and their costs."""
    model, names = deployment.model, [tensor.name for tensor in deployment.spec.inputs]
    if (signature := model.facts.home) is None or not model.takes_tensors:
        return {}, None
    targets = model.routes.for_shape(signature, deployment.config.max_batch).targets
    return dict(zip(names, signature, strict=True)), costs_of(targets)


def _of_steps(pipeline: BoundPipeline) -> tuple[dict[str, Shape], Costs | None]:
    """For one row, or one crop, in each step, and all of them on one device."""
    shapes: dict[str, Shape] = {}
    found: list[Costs] = []
    for step in pipeline.steps:
        own, costs = _timed(step.deployment)
        shapes |= {name: own[key] for key, name in step.from_request.items() if key in own}
        found += [costs] if costs else []
    if len(found) < len(pipeline.steps):
        return shapes, None
    modes = [mode for mode in found[0].run_ms if all(mode in each.run_ms for each in found)]
    return shapes, Costs(
        {mode: round(sum(each.run_ms[mode] for each in found), 3) for mode in modes},
        round(sum(each.fastest_ms for each in found), 3),
        round(sum(each.tight_below_ms or 0 for each in found), 3),
    )
