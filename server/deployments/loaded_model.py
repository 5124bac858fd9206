"""A model in the workers: its sessions and plans, and the routes open to a request of any shape.

Versions whose configs differ only in what the engines never see share one.
"""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Protocol

from duolane.models.config import ModelConfig
from duolane.models.spec import Tensors
from duolane.server.background import Background, Backoff
from duolane.server.build.cache import BuildCache
from duolane.server.build.messages import Findings
from duolane.server.deployments.faults.suspects import Suspects
from duolane.server.deployments.instance import Instance, Signature
from duolane.server.execution.batching import Padding
from duolane.server.execution.dispatcher import Target
from duolane.server.execution.pool import Station

KEPT_SIGNATURES = 256

# Sequences share a batch when they round up to the same multiple of this.
PADDING_STEP = 8

COMPILING = "The plan for this shape is not compiled yet, or --max-plans are in use."
OVERRIDING = "The request overrides a default value, so it runs by itself, on ONNX Runtime."

model_ids = itertools.count()  # the scheduler's names, for loaded models and deployments alike

_RouteKey = tuple[Signature, bool, int | None]  # with whether it may be padded, and `max_batch`


class Used(Protocol):
    users: int  # requests under way


@dataclass(slots=True, eq=False)
class Plan:
    """A shape compiled for each of a model's `compilers`."""

    instances: Sequence[Instance]
    inputs: Path  # that it was timed with
    used_ns: int = field(default_factory=monotonic_ns)
    users: int = 0  # requests that hold a route to it


@dataclass(frozen=True, slots=True)
class NoPlan:
    """Why a shape has none."""

    reason: str
    retry: Backoff | None = None  # if the cause may pass
    is_given_up: bool = False  # the builder kept failing
    relative_cost: float | None = None  # if it was too slow: see Route


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    signature: Signature
    targets: Sequence[Target]
    plan: Plan | None
    lacks_plan: bool  # and could get one


class LoadedModel:
    def __init__(
        self,
        label: str,
        file: Path,
        config: ModelConfig,
        findings: Findings,
        samples: dict[Signature, Path],
        cache: BuildCache,
        most_output_bytes: int,
    ) -> None:
        """It starts cold: no worker has it until the loader fills it."""
        self.id = next(model_ids)
        self.label = label
        self.file = file
        self.backends, self.host_nodes = config.backends, config.host_nodes
        self.max_batch = config.max_batch  # that its batch sizes are to be timed for
        self.findings = findings
        self.spec = findings.spec
        self.samples = samples  # inputs that are known to be good
        self.deployments: set[Used] = set()
        self.background = Background()
        self.suspects = Suspects()
        self.is_cold = True
        self.is_in_doubt = False  # some of its timings were made on a busy machine
        self.closed_for: str | None = None  # why it is to be given no more runs
        self.used_ns = monotonic_ns()  # when a request last asked for it
        self.throughput: list[Instance] = []
        self.stand_ins: list[Instance] = []  # ONNX Runtime in the latency lane
        self.compilers: Sequence[Station] = ()  # those that its plans are for
        self.plans: dict[Signature, Plan] = {}
        self.compiling: set[Signature] = set()
        self.declined: dict[Signature, NoPlan] = {}
        self.no_plans: str | None = None  # why no shape at all gets one
        self._pins = 0
        self._retiring: list[Plan] = []
        self._cache = cache
        self._most_output_bytes = most_output_bytes
        self._folders: dict[Path, Signature | None] = {}
        self._routes: dict[_RouteKey, Routes] = {}
        self._shared: dict[_RouteKey, list[Target]] = {}

    @property
    def instances(self) -> list[Instance]:
        plans = (*self.plans.values(), *self._retiring)
        return [*self.throughput, *self.stand_ins, *(i for plan in plans for i in plan.instances)]

    @property
    def is_in_memory(self) -> bool:
        return not self.is_cold and all(i.process.holds(i.runner) for i in self.instances)

    @property
    def is_in_use(self) -> bool:
        return self.is_pinned or any(deployment.users for deployment in self.deployments)

    @property
    def is_pinned(self) -> bool:
        return self._pins > 0

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep it in memory for runs of the server's own, which would only load it again."""
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1

    def route(self, inputs: Tensors, max_batch: int | None) -> tuple[Routes, int]:
        """The routes for these inputs, and how many rows they count as."""
        shapes = [inputs[tensor.name].shape for tensor in self.spec.inputs]
        if len(inputs) > len(shapes):
            return self._overriding_routes(tuple(shapes)), 1
        batching = self.findings.batching
        rows = shapes[0][0] if batching.enabled and shapes[0] else 0
        if rows and all(shape[:1] == (rows,) for shape in shapes):
            if rows > 1:
                shapes = [(1, *shape[1:]) for shape in shapes]
            pads = batching.padding is not None and batching.padding.is_safe_for(inputs)
            return self.routes(tuple(shapes), pads, max_batch), rows
        return self.routes(tuple(shapes), False, max_batch), 1

    def routes(self, signature: Signature, pads: bool, max_batch: int | None) -> Routes:
        routes = self._routes.get(key := (signature, pads, max_batch))
        if routes is None:
            if len(self._routes) >= KEPT_SIGNATURES:
                self.forget_routes()
            routes = self._routes[key] = self._make_routes(signature, pads, max_batch)
        return routes

    def forget_routes(self) -> None:
        """After a change to its instances or their costs."""
        self._routes.clear()
        self._shared.clear()

    def set_plan(self, signature: Signature, plan: Plan | NoPlan | None) -> None:
        """Serve a shape with a plan, or record why not, or forget it."""
        if old := self.plans.pop(signature, None):
            self._retiring.append(old)
            self.background.start(self._retire(old))
        if not isinstance(plan, Plan) and signature not in self.samples:
            for folder in [folder for folder, use in self._folders.items() if use == signature]:
                del self._folders[folder]
                self._cache.release(folder)
        self.declined.pop(signature, None)
        if isinstance(plan, NoPlan):
            if len(self.declined) >= KEPT_SIGNATURES:
                del self.declined[next(key for key in self.declined if key not in self.samples)]
            self.declined[signature] = plan
        elif plan:
            self.plans[signature] = plan
        self._routes.clear()

    def idlest_plan(self, unused_since_ns: int) -> Signature | None:
        """Of those compiled on demand. The shapes prepared at load keep theirs."""
        idle = {
            plan.used_ns: signature
            for signature, plan in self.plans.items()
            if plan.used_ns < unused_since_ns and signature not in self.samples
        }
        return idle[min(idle)] if idle else None

    def hold(self, folder: Path, signature: Signature | None = None) -> None:
        """Keep a cached folder for as long as the model, or that shape's plan."""
        if folder not in self._folders:
            self._folders[folder] = signature
            self._cache.hold(folder)

    def why_no_plan(self, signature: Signature) -> str:
        declined = self.declined.get(signature)
        return self.no_plans or (declined.reason if declined else COMPILING)

    async def close(self) -> None:
        """Once no deployment has it."""
        self.closed_for = self.closed_for or "It has been unloaded."
        await self.background.stop()
        for instance in self.instances:
            instance.unload()
        for folder in self._folders:
            self._cache.release(folder)

    async def _retire(self, plan: Plan) -> None:
        try:
            await drain(plan)
        finally:
            self._retiring.remove(plan)
            for instance in plan.instances:
                instance.unload()

    def _overriding_routes(self, signature: Signature) -> Routes:
        """For a request that sends an input which has a default. Plans hold that as a constant."""
        targets = [
            self.target(instance, signature, is_rows=False, fallback=OVERRIDING)
            for instance in (*self.throughput, *self.stand_ins)
        ]
        return Routes(signature, targets, plan=None, lacks_plan=False)

    def _make_routes(self, signature: Signature, pads: bool, max_batch: int | None) -> Routes:
        batching = self.findings.batching
        is_rows = batching.enabled and all(shape[:1] == (1,) for shape in signature)
        padding = batching.padding if pads else None
        shared = signature
        if padding:
            shared = tuple(
                (1, -(-shape[1] // PADDING_STEP) * PADDING_STEP, *shape[2:])
                if tensor.name in padding.inputs
                else shape
                for tensor, shape in zip(self.spec.inputs, signature, strict=True)
            )
        target = partial(self.target, is_rows=is_rows, max_batch=max_batch)
        if (key := (shared, pads, max_batch)) not in self._shared:
            self._shared[key] = [target(each, shared, padding=padding) for each in self.throughput]
        plan, declined = self.plans.get(signature), self.declined.get(signature)
        is_as_asked = plan or self.backends.latency == "onnxruntime"
        fallback = None if is_as_asked else self.why_no_plan(signature)
        is_final = declined is not None and declined.retry is None
        is_refused = is_final and self.backends.latency != "auto"
        instances = plan.instances if plan else () if is_refused else self.stand_ins
        latency = [target(instance, signature, fallback=fallback) for instance in instances]
        lacks_plan = not (is_as_asked or is_final or self.no_plans)
        return Routes(signature, [*self._shared[key], *latency], plan, lacks_plan)

    def target(
        self,
        instance: Instance,
        signature: Signature,
        is_rows: bool,
        max_batch: int | None = None,
        padding: Padding | None = None,
        fallback: str | None = None,
    ) -> Target:
        max_rows, sizes = instance.batch_sizes(max_batch)
        return Target(
            instance.station.worker,
            instance.runner,
            instance.costs(signature),
            max_rows if is_rows and instance.station.worker.mode == "throughput" else 1,
            instance.relative_cost if instance.report else 1.0,  # both lanes run the same engine
            is_divisible=is_rows,
            device=instance.device,
            precision=self.spec.precision,
            most_output_bytes=self._most_output_bytes,
            sizes=sizes if is_rows else (),
            padding=padding,
            fallback=fallback,
            has_strings=any(tensor.datatype == "BYTES" for tensor in self.spec.inputs),
        )


async def drain(used: Used) -> None:
    # Polled, so that a request pays for no more than a counter.
    while used.users:
        await asyncio.sleep(0.01)
