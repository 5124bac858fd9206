"""How a version, its lanes and its variants are described to callers."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from duolane.backends.base import Reach
from duolane.backends.catalog import Inventory
from duolane.models.errors import NotReady
from duolane.models.quantize.report import Report
from duolane.server.admin.generation import GenerationDescription
from duolane.server.admin.pipeline import StepDescription, describe_steps
from duolane.server.admin.rollout import Rollout, VersionSummary, summarize
from duolane.server.admin.shards import ShardsDescription
from duolane.server.deployments.instance import Instance, Signature, powers_of_two_to
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.pipelines.pipeline import BoundPipeline
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import DORMANT, Status, VersionEntry
from duolane.server.deployments.versions.variants import Attempt, Variants
from duolane.server.protocols.dependencies import provided
from duolane.server.protocols.oip.metadata import TensorDescription


class BatchingDescription(BaseModel):
    """Whether requests can share a run."""

    enabled: bool = Field(description="Whether they can.")
    reason: str = Field(description="What was found when the model was checked.")
    pads: bool = Field(description="Whether sequences of different lengths share batches.")


class Lane(BaseModel):
    backend: str = Field(description="The engine: `opencl`, `onnxruntime` or `overlay`.")
    device: str = Field(description="The name of the device that it runs on.")
    hardware: str = Field(description="Lanes with the same value take turns on it.")
    workers: int = Field(description="How many processes serve the lane.")
    reason: str | None = Field(None, description="Why this is not the lane's first choice.")


class LatencyLane(Lane):
    """The lane that runs one request at a time, for tight deadlines."""

    ms: float | None = Field(description="The measured time of one row.")
    nodes_on_device: int = Field(description="The graph's nodes that run as compiled kernels.")
    nodes_on_host: int = Field(description="The nodes that run on ONNX Runtime.")
    host_reasons: list[str] | None = Field(default=None, description="Why those were not compiled.")
    tuned: bool | None = Field(default=None, description="Whether its kernels have been tuned.")
    activation_mib: float | None = Field(
        default=None, description="The memory of the plan's intermediate tensors."
    )
    compiled_shapes: list[dict[str, list[int]]] = Field(
        default=[], description="For each compiled plan, the shape of each input."
    )
    max_tokens: int | None = Field(
        default=None, description="One plan serves every length up to this."
    )
    padded_to: list[int] | None = Field(
        default=None, description="If it pads to one of these lengths."
    )
    unpacked_reason: str | None = Field(
        default=None, description="Why its sequences are not packed."
    )


class ThroughputLane(Lane):
    """The lane that runs requests in batches, for loose deadlines."""

    ms_by_batch: dict[int, float] = Field(description="The time of a batch, by its rows.")
    max_batch_tokens: int | None = Field(
        None, description="In a batch of texts that requests share."
    )


class Lanes(BaseModel):
    """Where a model runs, and what that costs."""

    latency: LatencyLane = Field(description="For tight deadlines.")
    throughput: ThroughputLane = Field(description="For loose deadlines, and for none.")


class VariantProgress(BaseModel):
    """How far quantizing has come."""

    step: str = Field(description="What is being done.")
    share: float = Field(description="From 0 to 1.")


class VariantDescription(BaseModel):
    """A copy of a version in INT8 or FP16, or the job that is making one."""

    name: str = Field(description="The model.")
    version: int = Field(description="The version that it is made from.")
    precision: str = Field(description="What a request gives as `precision` to get it.")
    state: Literal[Status, "quantizing"] = Field(description="Of the latest attempt to make it.")
    reason: str | None = Field(default=None, description="Why that failed.")
    progress: VariantProgress | None = Field(default=None, description="While it is being made.")
    serves: bool = Field(description="An older one serves while it is replaced, or if that fails.")
    used_by_auto: bool = Field(description="Whether `precision=auto` may choose it.")
    warnings: list[str] = Field(default=[], description="Where it is inaccurate, or no faster.")
    sha256: str | None = Field(default=None, description="Of its ONNX file.")
    report: Report | None = Field(default=None, description="Its accuracy, size and speed.")
    lanes: Lanes | None = Field(default=None, description="Once it is loaded.")
    generation: GenerationDescription | None = Field(default=None, description="If it generates.")


class Description(VersionSummary):
    """One version of a model: its state, its config, its tensors and its costs."""

    name: str = Field(description="The model.")
    versions: list[int] = Field(description="The numbers of all the model's versions.")
    rollout: Rollout = Field(description="The state and the traffic of all of them.")
    sha256: str | None = Field(description="Of its ONNX file. A pipeline has none.")
    files: dict[str, str] = Field(description="The SHA-256 of each file beside the model.")
    config: dict[str, Any] = Field(description="Without the keys that have their defaults.")
    task: str | None = Field(
        default=None, description="What `results` holds for pictures or texts, by the config."
    )
    inputs: list[TensorDescription] = Field(
        default=[], description="The tensors that a request must send. Empty until it has loaded."
    )
    optional_inputs: list[TensorDescription] | None = Field(
        default=None, description="Those with a default value, unless there are over 8."
    )
    outputs: list[TensorDescription] = Field(default=[], description="The tensors that it gives.")
    batching: BatchingDescription | None = Field(default=None, description="Once it has loaded.")
    lanes: Lanes | None = Field(
        default=None,
        description="Left out for a version not yet loaded since the server started, and for a "
        "sharded language model.",
    )
    generation: GenerationDescription | None = Field(
        default=None, description="Of a language model that is loaded. `lanes` are for tensors."
    )
    steps: list[StepDescription] | None = Field(
        default=None,
        description="Of a pipeline, which has no `lanes`. Empty while its models are not ready or "
        "do not fit, and `reason` then says why.",
    )
    shards: ShardsDescription | None = Field(
        default=None, description="Of a model with `shards` that is loaded."
    )
    variants: dict[str, VariantDescription] = Field(
        default={}, description="Its quantized copies, by precision."
    )


@dataclass(frozen=True, slots=True)
class Describer:
    index: VersionIndex
    variants: Variants
    inventory: Inventory

    def describe(self, entry: VersionEntry) -> Description:
        description, attempts = (
            _describe(entry, self.index, self.inventory),
            self.variants.attempts(entry),
        )
        description.variants = {
            precision: _describe_variant(entry, precision, attempts.get(precision), self.inventory)
            for precision in sorted({*entry.variants, *attempts})
        }
        return description


TheDescriber = Annotated[Describer, provided(Describer)]


def _describe(entry: VersionEntry, index: VersionIndex, inventory: Inventory) -> Description:
    version, deployment = entry.version, entry.deployment
    description = Description(
        **dict(summarize(entry, index, index.traffic(version.name))),
        name=version.name,
        versions=list(index.models.get(version.name, ())),
        rollout=Rollout.of(version.name, index),
        sha256=version.contents.file or None,
        files=version.contents.companions,
        config=version.contents.config.as_json(),
    )
    if version.contents.config.pipeline:
        description.steps = []
    try:
        deployment = deployment and deployment.current()
    except NotReady as error:
        description.reason, deployment = str(error), None
    if deployment:
        description.task = task.name if (task := deployment.interpreter.task) else None
        description.inputs = [TensorDescription.of(tensor) for tensor in deployment.spec.inputs]
        optional = deployment.spec.listed_optional_inputs
        description.optional_inputs = list(map(TensorDescription.of, optional)) or None
        description.outputs = [TensorDescription.of(tensor) for tensor in deployment.spec.outputs]
    if isinstance(deployment, BoundPipeline):
        description.steps = describe_steps(deployment)
    elif deployment:
        batching = deployment.model.facts.findings.batching
        description.batching = BatchingDescription(
            enabled=batching.enabled,
            reason=batching.reason,
            pads=deployment.model.routes.packing is not None and deployment.config.batching,
        )
        if not deployment.model.is_cold:
            description.lanes = _lanes(deployment, inventory)
            description.generation = GenerationDescription.of(deployment.model.generators)
            description.shards = ShardsDescription.of(deployment.model)
    return description


def _lanes(deployment: Deployment, inventory: Inventory) -> Lanes | None:
    model = deployment.model
    if not model.takes_tensors:
        return None
    signature = next(iter(model.facts.samples), None)
    return Lanes(
        latency=_latency_lane(model, signature),
        throughput=_throughput_lane(deployment, signature, inventory),
    )


def _latency_lane(model: LoadedModel, signature: Signature | None) -> LatencyLane:
    plan = None if signature is None else model.plans.compiled.get(signature)
    instances = plan.instances if plan else model.fallbacks
    first, report = instances[0], instances[0].report
    reach = model.plans.reach if plan else Reach()
    names = [tensor.name for tensor in model.facts.spec.inputs]
    return LatencyLane(
        backend=first.device.backend,
        device=first.device.name,
        hardware=first.handle.worker.device,
        workers=len(instances),
        reason=None if plan else model.plans.why_not(signature or ()),
        ms=None if signature is None else _ms(model, first, signature, rows=1),
        nodes_on_device=report.nodes_on_device if report else 0,
        nodes_on_host=report.nodes_on_host if report else model.facts.spec.nodes,
        host_reasons=list(report.host_reasons) if report else None,
        tuned=first.is_tuned if report else None,
        activation_mib=round(report.activation_bytes / 2**20, 2) if report else None,
        compiled_shapes=[dict(zip(names, map(list, s), strict=True)) for s in model.plans.compiled],
        max_tokens=reach.longest or None,
        padded_to=list(reach.padded_to) or None,
        unpacked_reason=reach.reason,
    )


def _throughput_lane(
    deployment: Deployment, signature: Signature | None, inventory: Inventory
) -> ThroughputLane:
    model = deployment.model
    first, *others = model.routes.batchers
    notes = (*inventory.sessions.notes, model.plans.why_not_batched)
    max_rows, _ = first.batch_sizes(deployment.config.max_batch)
    return ThroughputLane(
        backend=first.device.backend,
        device=first.device.name,
        hardware=first.handle.worker.device,
        workers=1 + len(others),
        reason=None if first.report else " ".join(filter(None, notes)) or None,
        max_batch_tokens=first.max_tokens if model.routes.packing else None,
        ms_by_batch={}
        if signature is None
        else {rows: _ms(model, first, signature, rows) for rows in powers_of_two_to(max_rows)},
    )


def _ms(model: LoadedModel, instance: Instance, signature: Signature, rows: int) -> float:
    if rows > 1 and instance.token_profile and (tokens := model.routes.tokens_in(signature)):
        return round(instance.token_costs().profiled_ns(rows * tokens) / 1e6, 3)
    return round(instance.costs(signature).profiled_ns(rows) / 1e6, 3)


def _describe_variant(
    entry: VersionEntry, precision: str, attempt: Attempt | None, inventory: Inventory
) -> VariantDescription:
    warm = entry.deployment.variants.get(precision) if entry.deployment else None
    described = VariantDescription(
        name=entry.version.name,
        version=entry.version.number,
        precision=precision,
        state="loading"
        if entry.deployment and not (warm or entry.state is DORMANT)
        else entry.status,
        serves=warm is not None or (entry.state is DORMANT and precision in entry.variants),
        used_by_auto=warm is not None and warm.suits_auto,
        lanes=_lanes(warm, inventory) if warm else None,
        generation=GenerationDescription.of(warm.model.generators) if warm else None,
    )
    if stored := entry.variants.get(precision):
        described.sha256, described.report = stored.file, Report.model_validate(stored.report)
        described.warnings = described.report.warnings
        described.used_by_auto |= entry.state is DORMANT and described.report.suits_auto
    failure = attempt.failure if attempt else entry.variant_failures.get(precision)
    if failure:
        described.state, described.reason = "failed", str(failure)
    elif attempt:
        described.state = "loading" if attempt.is_loading else "quantizing"
        described.progress = VariantProgress.model_validate(attempt.progress, from_attributes=True)
    return described
