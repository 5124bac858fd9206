"""Times a warm variant beside its original. The runs wait their turn, so they break no promise."""

import asyncio
from pathlib import Path

from duolane.models.processing.tensor_files import load_tensors
from duolane.models.quantize.report import Speed, wants_another_round
from duolane.models.spec import Tensors
from duolane.server.deployments.deployment import Deployment
from duolane.server.deployments.profiling import probe
from duolane.server.execution.dispatcher import Dispatcher


async def measure_speedup(
    dispatcher: Dispatcher, original: Deployment, variant: Deployment, sample: Path
) -> dict[str, Speed]:
    """For each lane that runs both."""
    inputs = await asyncio.to_thread(load_tensors, sample)
    speeds = {}
    for lane in sorted(_lanes(original, inputs) & _lanes(variant, inputs)):
        rounds: list[tuple[int, int]] = []
        while wants_another_round(rounds):
            before_ns = await _run_ns(dispatcher, original, lane, inputs)
            rounds.append((before_ns, await _run_ns(dispatcher, variant, lane, inputs)))
        speeds[lane] = Speed.of(rounds)
    return speeds


def _lanes(deployment: Deployment, inputs: Tensors) -> set[str]:
    return {target.worker.mode for target in deployment.route(inputs)[0].targets}


async def _run_ns(
    dispatcher: Dispatcher, deployment: Deployment, lane: str, inputs: Tensors
) -> int:
    routes, rows = deployment.route(inputs)
    target = next(target for target in routes.targets if target.worker.mode == lane)
    if routes.plan:
        routes.plan.users += 1  # or tuning could unload it
    try:
        return (await probe(dispatcher, deployment.id, target, inputs, rows)).run_ns
    finally:
        if routes.plan:
            routes.plan.users -= 1
