"""Loading a pipeline. It has no files, so that means waiting for its steps' models."""

import asyncio
from time import monotonic

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig, NotReady
from duolane.server.deployments.loader import OnProgress
from duolane.server.deployments.pipelines.pipeline import Pipeline, StepAsleep
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import NO_STORE

# Pipelines that are loaded at the same time may name each other's versions.
LONGEST_WAIT_S = 600
POLL_S = 0.05


async def open_pipeline(
    index: VersionIndex,
    name: str,
    label: str,
    config: ModelConfig,
    report: OnProgress,
    checks: bool,
) -> Pipeline:
    """Raises if it `checks` and the steps do not fit or are not ready.

    A stored pipeline loads even so. It refuses requests until its models are put right.
    """
    pipeline = Pipeline(name, label, config, index)
    report("waiting for its steps' models")
    models = {step.model for step in pipeline.graph.steps} - {name}
    limit_s = monotonic() + LONGEST_WAIT_S
    while True:
        try:
            await _wake_steps(index, pipeline)
            return pipeline
        except (BadConfig, NotReady):
            if monotonic() > limit_s or not any(_is_loading(index, model) for model in models):
                if checks:
                    raise
                return pipeline
        await asyncio.sleep(POLL_S)


async def _wake_steps(index: VersionIndex, pipeline: Pipeline) -> None:
    """Load the dormant versions that its steps name. Raises as `Pipeline.resolve` does."""
    while True:
        try:
            pipeline.resolve()
            return
        except StepAsleep as asleep:
            index.wanted.emit(asleep.entry)
            assert asleep.entry.waking
            if failure := await asyncio.shield(asleep.entry.waking):
                raise NotReady(f"{asleep} {failure}") from None


def _is_loading(index: VersionIndex, model: str) -> bool:
    entries = index.models.get(model, {}).values()
    return any(entry.status == "loading" and entry.progress != NO_STORE for entry in entries)
