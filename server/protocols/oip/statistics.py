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

router = APIRouter()


class Duration(BaseModel):
    """A count, and the time that was spent on what it counts."""

    count: int = Field(default=0, description="How many there were.")
    ns: int = Field(default=0, description="Their time in all, in nanoseconds.")


class RequestStatistics(BaseModel):
    """Where the requests' time went."""

    success: Duration = Field(description="Answered requests, from first byte to answer.")
    fail: Duration = Field(description="Failed requests, other than malformed ones.")
    queue: Duration = Field(description="Waiting to run.")
    compute_input: Duration = Field(description="Receiving and preprocessing.")
    compute_infer: Duration = Field(description="Running.")
    compute_output: Duration = Field(description="Postprocessing.")
    # Triton's tools expect these keys.
    cache_hit: Duration = Field(default=Duration(), description="Always 0: answers are not cached.")
    cache_miss: Duration = Field(
        default=Duration(), description="Always 0: answers are not cached."
    )


class BatchStatistics(BaseModel):
    """The batches of one size."""

    batch_size: int = Field(description="Their rows.")
    compute_infer: Duration = Field(description="Their runs.")


class VersionStatistics(BaseModel):
    """What one version has done since it was loaded."""

    name: str = Field(description="The model.")
    version: str = Field(description="The version's number.")
    last_inference: int = Field(description="Milliseconds since 1970, or 0.")
    inference_count: int = Field(description="Rows.")
    execution_count: int = Field(description="Batches.")
    inference_stats: RequestStatistics = Field(description="By stage.")
    batch_stats: list[BatchStatistics] = Field(description="By the size of the batch.")


class Statistics(BaseModel):
    """Triton's statistics."""

    model_stats: list[VersionStatistics] = Field(description="An entry for each loaded version.")


@router.get("/v2/models/stats")
async def all_statistics(index: TheIndex, caller: Caller) -> Statistics:
    """Of every loaded version that the caller's key is for."""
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
            success=Duration(count=usage.answers, ns=total_ns),
            fail=_duration(usage.failures),
            queue=Duration(count=usage.answers, ns=usage.queue_ns),
            compute_input=Duration(count=usage.answers, ns=usage.input_ns),
            compute_infer=Duration(count=usage.answers, ns=usage.run_ns),
            compute_output=Duration(count=usage.answers, ns=usage.output_ns),
        ),
        batch_stats=[
            BatchStatistics(batch_size=rows, compute_infer=_duration(usage.batches[rows]))
            for rows in sorted(usage.batches)
        ],
    )


def _duration(tally: Tally) -> Duration:
    return Duration(count=tally.count, ns=tally.ns)
