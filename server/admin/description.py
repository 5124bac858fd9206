"""How a version, its lanes and its variants are described to callers."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from duolane.backends.base import Reach
from duolane.backends.catalog import Inventory
from duolane.models.quantize.report import Report
from duolane.models.registry.routing import Routing
from duolane.server.deployments.instance import Instance, Signature, powers_of_two_to
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import DORMANT, Status, VersionEntry
from duolane.server.deployments.versions.variants import Attempt, Variants
from duolane.server.protocols.dependencies import provided
from duolane.server.protocols.oip.metadata import TensorDescription


class BatchingDescription(BaseModel):
    enabled: bool
    reason: str
    pads: bool = Field(description="Whether sequences of different lengths share batches.")


class Lane(BaseModel):
    backend: str
    device: str
    hardware: str = Field(description="Lanes with the same value take turns on it.")
    workers: int
    reason: str | None = Field(None, description="Why this is not the lane's first choice.")


class LatencyLane(Lane):
    ms: float | None
    nodes_on_device: int
    nodes_on_host: int
    host_reasons: list[str] | None = None
    tuned: bool | None = None
    activation_mib: float | None = None
    compiled_shapes: list[dict[str, list[int]]] = []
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
    ms_by_batch: dict[int, float]
    max_batch_tokens: int | None = Field(
        None, description="In a batch of texts that requests share."
    )


class Lanes(BaseModel):
    latency: LatencyLane
    throughput: ThroughputLane


class VariantProgress(BaseModel):
    step: str
    share: float = Field(description="From 0 to 1.")


class VariantDescription(BaseModel):
    name: str
    version: int
    precision: str
    state: Status | Literal["quantizing"] = Field(description="Of the latest attempt to make it.")
    reason: str | None = Field(default=None, description="Why that failed.")
    progress: VariantProgress | None = None
    serves: bool = Field(description="An older one serves while it is replaced, or if that fails.")
    used_by_auto: bool
    warnings: list[str] = []
    sha256: str | None = None
    report: Report | None = None
    lanes: Lanes | None = None


class Description(BaseModel):
    name: str
    version: int
    versions: list[int]
    state: Status
    reason: str | None = Field(None, description="Why it failed.")
    progress: str | None = Field(None, description="The step that its loading has reached.")
    in_memory: bool | None = Field(
        default=None, description="Of a ready version. If not, the next request brings it back."
    )
    staged: bool = Field(description="Whether it serves only when it is named, or an alias is.")
    aliases: list[str] = Field(description="Those that name this version.")
    created: datetime
    sha256: str
    files: dict[str, str] = Field(description="The SHA-256 of each file beside the model.")
    config: dict[str, Any]
    task: str | None = Field(
        default=None, description="What `results` holds for pictures or texts, by the config."
    )
    inputs: list[TensorDescription] = []
    optional_inputs: list[TensorDescription] | None = Field(
        default=None, description="Those with a default value, unless there are over 8."
    )
    outputs: list[TensorDescription] = []
    batching: BatchingDescription | None = None
    lanes: Lanes | None = Field(
        default=None, description="Left out for a version not yet loaded since the server started."
    )
    variants: dict[str, VariantDescription] = {}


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
        name=version.name,
        version=version.number,
        versions=list(index.models.get(version.name, ())),
        state=entry.status,
        reason=entry.failure,
        progress=entry.progress if entry.status == "loading" else None,
        staged=entry.is_staged,
        aliases=index.routings.get(version.name, Routing()).aliases_of(version.number),
        created=version.created,
        sha256=version.contents.file,
        files=version.contents.companions,
        config=version.contents.config.as_json(),
    )
    if entry.status == "ready":
        description.in_memory = entry.is_warm
    if deployment:
        batching = deployment.model.facts.findings.batching
        description.task = task.name if (task := deployment.interpreter.task) else None
        description.inputs = [TensorDescription.of(tensor) for tensor in deployment.spec.inputs]
        optional = deployment.spec.listed_optional_inputs
        description.optional_inputs = list(map(TensorDescription.of, optional)) or None
        description.outputs = [TensorDescription.of(tensor) for tensor in deployment.spec.outputs]
        description.batching = BatchingDescription(
            enabled=batching.enabled,
            reason=batching.reason,
            pads=deployment.model.routes.packing is not None and deployment.config.batching,
        )
        if not deployment.model.is_cold:
            description.lanes = _lanes(deployment, inventory)
    return description


def _lanes(deployment: Deployment, inventory: Inventory) -> Lanes:
    model = deployment.model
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
