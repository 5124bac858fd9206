"""The routes that a request of any shape may take through a loaded model's instances."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from duolane.backends.catalog import SESSIONS
from duolane.models.spec import Tensors
from duolane.server.deployments.instance import Instance, Signature
from duolane.server.deployments.plans import KEPT_SIGNATURES, LoadedPlan, ModelFacts, Plans
from duolane.server.execution.batching import Padding
from duolane.server.execution.dispatcher import RunTarget

# Sequences share a batch when they round up to the same multiple of this.
PADDING_STEP = 8
OVERRIDING = "The request overrides a default value, so it runs by itself, on ONNX Runtime."

_RouteKey = tuple[Signature, bool, int | None]  # with whether it may be padded, and `max_batch`


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    signature: Signature
    targets: Sequence[RunTarget]
    plan: LoadedPlan | None
    lacks_plan: bool  # and could get one


class RouteTable:
    """Caches routes by shape. Requests share a batch only if they get the same target object."""

    def __init__(
        self,
        facts: ModelFacts,
        throughput: Sequence[Instance],
        fallbacks: Sequence[Instance],
        plans: Plans,
    ) -> None:
        self._facts = facts
        self._throughput = throughput
        self._fallbacks = fallbacks
        self._plans = plans
        self._revision = plans.revision
        self._routes: dict[_RouteKey, Routes] = {}
        self._shared: dict[_RouteKey, list[RunTarget]] = {}

    def for_inputs(self, inputs: Tensors, max_batch: int | None) -> tuple[Routes, int]:
        """The routes for these inputs, and how many rows they count as."""
        shapes = [inputs[tensor.name].shape for tensor in self._facts.spec.inputs]
        if len(inputs) > len(shapes):
            return self._overriding_routes(tuple(shapes)), 1
        batching = self._facts.findings.batching
        rows = shapes[0][0] if batching.enabled and shapes[0] else 0
        if rows and (len(shapes) == 1 or all(shape[:1] == (rows,) for shape in shapes)):
            if rows > 1:
                shapes = [(1, *shape[1:]) for shape in shapes]
            pads = batching.padding is not None and batching.padding.is_safe_for(inputs)
            return self.for_shape(tuple(shapes), pads, max_batch), rows
        return self.for_shape(tuple(shapes), False, max_batch), 1

    def for_shape(self, signature: Signature, pads: bool, max_batch: int | None) -> Routes:
        if self._revision != self._plans.revision:
            self._revision = self._plans.revision
            self._routes.clear()
        routes = self._routes.get(key := (signature, pads, max_batch))
        if routes is None:
            if len(self._routes) >= KEPT_SIGNATURES:
                self.clear()
            routes = self._routes[key] = self._make_routes(signature, pads, max_batch)
        return routes

    def clear(self) -> None:
        """Call after the model's instances or their costs change."""
        self._routes.clear()
        self._shared.clear()

    def _overriding_routes(self, signature: Signature) -> Routes:
        """Session-only routes for a request that overrides a default, which plans bake in."""
        targets = [
            self.target(instance, signature, is_rows=False, fallback=OVERRIDING)
            for instance in (*self._throughput, *self._fallbacks)
        ]
        return Routes(signature, targets, plan=None, lacks_plan=False)

    def _make_routes(self, signature: Signature, pads: bool, max_batch: int | None) -> Routes:
        batching = self._facts.findings.batching
        is_rows = batching.enabled and all(shape[:1] == (1,) for shape in signature)
        padding = batching.padding if pads else None
        shared = signature
        if padding:
            shared = tuple(
                (1, -(-shape[1] // PADDING_STEP) * PADDING_STEP, *shape[2:])
                if tensor.name in padding.inputs
                else shape
                for tensor, shape in zip(self._facts.spec.inputs, signature, strict=True)
            )
        target = partial(self.target, is_rows=is_rows, max_batch=max_batch)
        if (key := (shared, pads, max_batch)) not in self._shared:
            self._shared[key] = [target(each, shared, padding=padding) for each in self._throughput]
        plan, declined = self._plans.compiled.get(signature), self._plans.declined.get(signature)
        is_as_asked = plan or self._facts.latency_backend == SESSIONS
        fallback = None if is_as_asked else self._plans.why_not(signature)
        is_final = declined is not None and declined.retry is None
        is_refused = is_final and self._facts.latency_backend != "auto"
        instances = plan.instances if plan else () if is_refused else self._fallbacks
        latency = [target(instance, signature, fallback=fallback) for instance in instances]
        lacks_plan = not (is_as_asked or is_final or self._plans.why_none)
        return Routes(signature, [*self._shared[key], *latency], plan, lacks_plan)

    def target(
        self,
        instance: Instance,
        signature: Signature,
        is_rows: bool,
        max_batch: int | None = None,
        padding: Padding | None = None,
        fallback: str | None = None,
    ) -> RunTarget:
        max_rows, sizes = instance.batch_sizes(max_batch)
        return RunTarget(
            instance.handle.worker,
            instance.runner,
            instance.costs(signature),
            max_rows if is_rows and instance.handle.worker.mode == "throughput" else 1,
            instance.relative_cost if instance.report else 1.0,  # both lanes run the same engine
            is_divisible=is_rows,
            device=instance.device,
            precision=self._facts.spec.precision,
            most_output_bytes=self._facts.most_output_bytes,
            sizes=sizes if is_rows else (),
            padding=padding,
            fallback=fallback,
            has_strings=any(tensor.datatype == "BYTES" for tensor in self._facts.spec.inputs),
        )
