"""What is recorded of a pipeline's steps, and their metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from prometheus_client.core import CounterMetricFamily, Metric

from duolane.server.scheduling.messages import Reason


class ServedStep(Struct, omit_defaults=True, gc=False):
    """How one step of a pipeline was served. A step without crops did not run, and has no lane."""

    name: Annotated[str, Meta(description="The step's. A nested pipeline's are `outer/inner`.")]
    model: Annotated[str, Meta(description="The model that it ran.")]
    version: Annotated[int, Meta(description="That model's version.")]
    rows: Annotated[int, Meta(description="This request's rows, or its crops.")]
    started_ms: Annotated[
        float, Meta(description="From the request's first byte until the step could begin.")
    ]
    preprocess_ms: Annotated[float, Meta(description="Decoding, tokenizing or cutting crops.")]
    queue_ms: Annotated[float, Meta(description="Waiting for its run.")]
    run_ms: Annotated[float, Meta(description="Running the model.")]
    preempted_ms: Annotated[float, Meta(description="How long its run was paused.")]
    total_ms: Annotated[float, Meta(description="From `started_ms` to the end of its run.")]
    device_ms: Annotated[float, Meta(description="This request's part of a run that was shared.")]
    deadline_ms: Annotated[
        float, Meta(description="Its share of the time that was left, or 0 without a deadline.")
    ]
    batch_size: Annotated[
        int, Meta(description="The rows in its run, those of other requests included.")
    ]
    mode: Annotated[str | None, Meta(description="The lane.")] = None
    backend: Annotated[str | None, Meta(description="The engine.")] = None
    device: Annotated[str | None, Meta(description="The name of the device.")] = None
    precision: Annotated[str | None, Meta(description="That of the model or variant.")] = None
    reason: Annotated[Reason | None, Meta(description="Why this lane.")] = None
    fallback: Annotated[str | None, Meta(description="Why ONNX Runtime stood in, if so.")] = None


class StepMetrics:
    """Labels are the names in stored configs, so they are bounded."""

    def __init__(self) -> None:
        # By pipeline, step and lane: runs, rows, and milliseconds of preprocessing, queue and run.
        self._steps: dict[tuple[str, str, str], list[float]] = {}
        self._device_us: Counter[tuple[str, str]] = Counter()

    def count(self, model: str, steps: Sequence[ServedStep], outcome: str) -> None:
        device_ms = 0.0
        for step in steps:
            if step.mode:
                sums = self._steps.setdefault((model, step.name, step.mode), [0, 0, 0, 0, 0])
                sums[0] += 1
                sums[1] += step.rows
                sums[2] += step.preprocess_ms
                sums[3] += step.queue_ms
                sums[4] += step.run_ms
                device_ms += step.device_ms
        self._device_us[model, outcome] += round(1000 * device_ms)

    def forget(self, model: str) -> None:
        self._steps = {key: sums for key, sums in self._steps.items() if key[0] != model}
        for key in [key for key in self._device_us if key[0] == model]:
            del self._device_us[key]

    def collect(self) -> Iterator[Metric]:
        labels = ("model", "step", "mode")
        runs = _counter("steps", "Steps of pipelines that have run.", labels)
        rows = _counter("step_rows", "Their rows, or crops.", labels)
        seconds = _counter("step_seconds", "Their time, by stage.", (*labels, "stage"))
        for key, (count, row_count, *stages_ms) in self._steps.items():
            runs.add_metric(key, count)
            rows.add_metric(key, row_count)
            for stage, ms in zip(("preprocess", "queue", "run"), stages_ms, strict=True):
                seconds.add_metric((*key, stage), ms / 1000)
        about = "Device time of pipelines' steps, by how their request ended."
        device = _counter("device_seconds", about, ("model", "outcome"))
        for ending, us in self._device_us.items():
            device.add_metric(ending, us / 1e6)
        yield from (runs, rows, seconds, device)


def _counter(name: str, about: str, labels: Sequence[str]) -> CounterMetricFamily:
    return CounterMetricFamily(f"duolane_pipeline_{name}", about, labels=labels)
