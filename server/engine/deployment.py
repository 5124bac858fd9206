"""One version, loaded in the workers: the routes open to a request of any shape."""

import asyncio
import itertools
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any

from duolane.models.config import ModelConfig
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.text import Tokenizer
from duolane.models.spec import Tensors
from duolane.server.config import Settings
from duolane.server.engine.build_cache import BuildCache
from duolane.server.engine.dispatcher import Target
from duolane.server.engine.instance import Instance, Signature
from duolane.server.engine.job_messages import Findings
from duolane.server.engine.usage import Usage
from duolane.server.engine.workers.stations import Station
from duolane.server.scheduling.handling import HandlingTimes

KEPT_SIGNATURES = 256

# Sequences share a batch when they round up to the same multiple of this.
PADDING_STEP = 8

COMPILING = "The plan for this shape is not compiled yet, or --max-plans are in use."
OVERRIDING = "The request overrides a default value, so it runs by itself, on ONNX Runtime."

_ids = itertools.count()


@dataclass(slots=True, eq=False)
class Plan:
    """A shape compiled for each of a deployment's `compilers`."""

    instances: Sequence[Instance]
    used_ns: int = field(default_factory=monotonic_ns)
    users: int = 0  # requests that hold a route to it


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    signature: Signature
    targets: Sequence[Target]
    plan: Plan | None
    lacks_plan: bool  # and could get one


class Deployment:
    def __init__(
        self,
        label: str,
        file: Path,
        config: ModelConfig,
        findings: Findings,
        cache: BuildCache,
        settings: Settings,
        tokenizer: Tokenizer | None,
    ) -> None:
        """Raises BadConfig if the config does not suit the model."""
        self.id = next(_ids)
        self.label = label
        self.file = file
        self.config = config
        self.findings = findings
        self.spec = findings.spec
        self.precision = findings.spec.precision
        self.variants: dict[str, Deployment] = {}  # the same version in other precisions
        self.suits_auto = False  # of a variant: it is both faster and accurate enough
        self.interpreter = Interpreter(
            config, self.spec, settings.max_megapixels * 10**6, tokenizer
        )
        self.handling = HandlingTimes()
        self.usage = Usage()
        self.users = 0  # requests under way
        self.timed_ns = monotonic_ns()  # when its costs were last measured on purpose
        self.used_ns = monotonic_ns()  # when a request last asked for it
        self.ran_ns = 0  # when one last ran to its end
        self.set_aside_for: str | None = None  # why it is to be given no more runs
        self.samples: dict[Signature, Path] = {}
        self.throughput: list[Instance] = []
        self.stand_ins: list[Instance] = []  # ONNX Runtime in the latency lane
        self.compilers: Sequence[Station] = ()  # those that its plans are for
        self.plans: dict[Signature, Plan] = {}
        self.compiling: set[Signature] = set()
        self.declined: dict[Signature, str] = {}
        self.no_plans: str | None = None  # why no shape at all gets one
        self.tuning: asyncio.Task[None] | None = None
        self._retiring: list[Plan] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._cache = cache
        self._most_output_bytes = settings.max_output_mib << 20
        self._folders: dict[Path, Signature | None] = {}
        self._routes: dict[tuple[Signature, bool], Routes] = {}
        self._shared: dict[tuple[Signature, bool], list[Target]] = {}

    @property
    def instances(self) -> list[Instance]:
        plans = (*self.plans.values(), *self._retiring)
        return [*self.throughput, *self.stand_ins, *(i for plan in plans for i in plan.instances)]

    @property
    def is_in_memory(self) -> bool:
        return all(instance.process.holds(instance.runner) for instance in self.instances)

    def route(self, inputs: Tensors) -> tuple[Routes, int]:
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
            return self.routes(tuple(shapes), pads), rows
        return self.routes(tuple(shapes)), 1

    def routes(self, signature: Signature, pads: bool = False) -> Routes:
        routes = self._routes.get((signature, pads))
        if routes is None:
            if len(self._routes) >= KEPT_SIGNATURES:
                self._routes.clear()
                self._shared.clear()
            routes = self._routes[signature, pads] = self._make_routes(signature, pads)
        return routes

    def set_plan(self, signature: Signature, plan: Plan | str | None) -> None:
        """Serve a shape with a plan, or record why not, or forget it."""
        if old := self.plans.pop(signature, None):
            self._retiring.append(old)
            self.in_background(self._retire(old))
        if not isinstance(plan, Plan) and signature not in self.samples:
            for folder in [folder for folder, use in self._folders.items() if use == signature]:
                del self._folders[folder]
                self._cache.release(folder)
        if isinstance(plan, str):
            if len(self.declined) >= KEPT_SIGNATURES:
                del self.declined[next(key for key in self.declined if key not in self.samples)]
            self.declined[signature] = plan
        elif plan:
            self.plans[signature] = plan
            self.declined.pop(signature, None)
        for pads in (False, True):
            self._routes.pop((signature, pads), None)

    def idlest_plan(self, unused_since_ns: int) -> Signature | None:
        """Of those compiled on demand. The shapes prepared at load keep theirs."""
        idle = {
            plan.used_ns: signature
            for signature, plan in self.plans.items()
            if plan.used_ns < unused_since_ns and signature not in self.samples
        }
        return idle[min(idle)] if idle else None

    def hold(self, folder: Path, signature: Signature | None = None) -> None:
        """Keep a cached folder for as long as the version, or that shape's plan."""
        if folder not in self._folders:
            self._folders[folder] = signature
            self._cache.hold(folder)

    def why_no_plan(self, signature: Signature) -> str:
        return self.no_plans or self.declined.get(signature, COMPILING)

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the version is unloaded."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop_background(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for variant in list(self.variants.values()):
            await variant.stop_background()

    async def close(self) -> None:
        await _drain(self)
        await self.stop_background()
        for instance in self.instances:
            instance.unload()
        for folder in self._folders:
            self._cache.release(folder)

    async def _retire(self, plan: Plan) -> None:
        try:
            await _drain(plan)
        finally:
            self._retiring.remove(plan)
            for instance in plan.instances:
                instance.unload()

    def _overriding_routes(self, signature: Signature) -> Routes:
        """For a request that sends an input which has a default. Plans hold that as a constant."""
        targets = [
            instance.target(
                signature,
                is_rows=False,
                fallback=OVERRIDING,
                precision=self.precision,
                most_output_bytes=self._most_output_bytes,
            )
            for instance in (*self.throughput, *self.stand_ins)
        ]
        return Routes(signature, targets, plan=None, lacks_plan=False)

    def _make_routes(self, signature: Signature, pads: bool) -> Routes:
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
        target = partial(
            Instance.target, precision=self.precision, most_output_bytes=self._most_output_bytes
        )
        if (shared, pads) not in self._shared:
            self._shared[shared, pads] = [
                target(instance, shared, is_rows, padding) for instance in self.throughput
            ]
        plan = self.plans.get(signature)
        is_as_asked = plan or self.config.backends.latency == "onnxruntime"
        fallback = None if is_as_asked else self.why_no_plan(signature)
        is_refused = self.config.backends.latency != "auto" and signature in self.declined
        instances = plan.instances if plan else () if is_refused else self.stand_ins
        latency = [target(instance, signature, is_rows, None, fallback) for instance in instances]
        targets = [*self._shared[shared, pads], *latency]
        return Routes(signature, targets, plan, lacks_plan=fallback == COMPILING)


async def _drain(used: Deployment | Plan) -> None:
    # Polled, so that a request pays for no more than a counter.
    while used.users:
        await asyncio.sleep(0.01)
