"""Triton's statistics extension."""

from time import monotonic_ns, time_ns

from fastapi import APIRouter
from pydantic import BaseModel, Field

from duolane.models.registry.registry import Version
from duolane.server.deployments.loaded_model import Deployment, Tally
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.protocols.dependencies import (
    TheIndex,
    TheReconciler,
)
from duolane.server.protocols.permissions import Caller

router = APIRouter(tags=["Open Inference Protocol"])


class RequestStatistics(BaseModel):
    success: Tally
    fail: Tally
    queue: Tally
    compute_input: Tally
    compute_infer: Tally
    compute_output: Tally
    # There is no cache of answers, but Triton's tools expect the keys.
    cache_hit: Tally = Tally()
    cache_miss: Tally = Tally()


class BatchStatistics(BaseModel):
    batch_size: int
    compute_infer: Tally


class VersionStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since 1970, or 0.")
    inference_count: int = Field(description="Rows.")
    execution_count: int = Field(description="Batches.")
    inference_stats: RequestStatistics
    batch_stats: list[BatchStatistics]


class Statistics(BaseModel):
    model_stats: list[VersionStatistics]


@router.get("/v2/models/stats")
async def all_statistics(index: TheIndex, caller: Caller) -> Statistics:
    names = sorted(filter(caller.sees, index.models))
    return Statistics(model_stats=_loaded(index, names))


@router.get("/v2/models/{name}/stats")
@router.get("/v2/models/{name}/versions/{version}/stats", include_in_schema=False)
async def model_statistics(
    name: str, index: TheIndex, reconciler: TheReconciler, version: str | None = None
) -> Statistics:
    """Of each loaded version, over all protocols, since it was loaded."""
    if version:
        return Statistics(model_stats=[_statistics(*await reconciler.ready(name, version))])
    index.find(name)
    return Statistics(model_stats=_loaded(index, [name]))


def _loaded(index: VersionIndex, names: list[str]) -> list[VersionStatistics]:
    return [
        _statistics(entry.version, entry.deployment)
        for name in names
        for entry in index.models[name].values()
        if entry.deployment
    ]


def _statistics(version: Version, deployment: Deployment) -> VersionStatistics:
    usage = deployment.usage
    total_ns = usage.input_ns + usage.queue_ns + usage.run_ns + usage.output_ns
    last_ms = (time_ns() - monotonic_ns() + usage.last_run_ns) // 10**6
    return VersionStatistics(
        name=version.name,
        version=str(version.number),
        last_inference=last_ms if usage.answers else 0,
        inference_count=usage.rows,
        execution_count=sum(batch.count for batch in usage.batches.values()),
        inference_stats=RequestStatistics(
            success=Tally(usage.answers, total_ns),
            fail=usage.failures,
            queue=Tally(usage.answers, usage.queue_ns),
            compute_input=Tally(usage.answers, usage.input_ns),
            compute_infer=Tally(usage.answers, usage.run_ns),
            compute_output=Tally(usage.answers, usage.output_ns),
        ),
        batch_stats=[
            BatchStatistics(batch_size=rows, compute_infer=usage.batches[rows])
            for rows in sorted(usage.batches)
        ],
    )
