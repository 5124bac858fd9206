"""How a pipeline's steps are described to callers."""

from collections import Counter
from statistics import fmean, median
from typing import Self

from pydantic import BaseModel, Field

from duolane.server.deployments.pipelines.pipeline import BoundPipeline, StepHistory
from duolane.server.deployments.pipelines.wiring import Step


class RecentRuns(BaseModel):
    """A step in the pipeline's latest requests on this replica."""

    requests: int = Field(description="How many these figures are of.")
    rows: float = Field(description="The mean of their rows, or crops.")
    run_ms: float | None = Field(description="The median run, if it had rows in any of them.")
    lanes: dict[str, int] = Field(description="How many ran in each lane.")

    @classmethod
    def of(cls, history: StepHistory) -> Self:
        ran = [(mode, ns) for mode, _, ns in history.runs if mode]
        return cls(
            requests=len(history.runs),
            rows=round(fmean(rows for _, rows, _ in history.runs), 2),
            run_ms=round(median(ns for _, ns in ran) / 1e6, 3) if ran else None,
            lanes=Counter(str(mode) for mode, _ in ran),
        )


class StepDescription(BaseModel):
    """One step of a pipeline, as it would run now."""

    name: str = Field(description="A nested pipeline's steps are `outer/inner`.")
    model: str = Field(description="The model that it runs.")
    version: int = Field(description="For an alias that is split, the one with the most traffic.")
    after: list[str] = Field(description="The steps that it waits for.")
    each: str | None = Field(description="The step on whose detections' crops it runs.")
    ms_by_lane: dict[str, float] = Field(description="The measured time of one row.")
    recent: RecentRuns | None = Field(description="Once it has had requests.")


def describe_steps(pipeline: BoundPipeline) -> list[StepDescription]:
    names = [step.name for step in pipeline.steps]
    return [
        StepDescription(
            name=step.name,
            model=step.model,
            version=step.version,
            after=[names[index] for index in step.after],
            each=None if step.crops_of is None else names[step.crops_of],
            ms_by_lane=_ms_by_lane(step),
            recent=RecentRuns.of(history) if history.runs else None,
        )
        for step, history in zip(pipeline.steps, pipeline.history, strict=True)
    ]


def _ms_by_lane(step: Step) -> dict[str, float]:
    targets = reversed(step.usual_routes.targets)
    return {each.worker.mode: round(each.costs.profiled_ns(1) / 1e6, 3) for each in targets}
