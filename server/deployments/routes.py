"""The routes that a request of any shape may take through a loaded model's instances.

Sequences that can be packed are costed by their tokens, and share a batch whatever their lengths.
Other requests are costed by their rows, and share one only with the same shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from duolane.backends.catalog import KERNELS, SESSIONS
from duolane.backends.sequences import LENGTHS, Packing, can_pad
from duolane.models.errors import BadInput
from duolane.models.spec import Tensors
from duolane.server.deployments.instance import Instance, Signature, count_elements
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.plans import KEPT_SIGNATURES, LoadedPlan, ModelFacts, Plans
from duolane.server.execution.batching import tokens_by_cost
from duolane.server.execution.dispatcher import RunTarget
from duolane.server.scheduling.estimator import Estimator

OVERRIDING = "The request overrides a default value, so it runs by itself, on ONNX Runtime."
UNBATCHED = "The throughput lane's plan does not take these shapes."
UNSUITED = "The plan for any length does not take these inputs."

# Tiles that overlap do more work than the picture has. Beyond this much, a session is faster.
MOST_TILED_WORK = 1.5

# Stand in for the signature of all packed requests that the home shape's plan takes, or does not.
_IN_REACH: Signature = ((-1,),)
_OUT_OF_REACH: Signature = ((-2,),)
_RouteKey = tuple[Signature, bool, int | None]  # with whether it is packed, and `max_batch`


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    signature: Signature  # of the plan that would serve it
    targets: Sequence[RunTarget]
    plan: LoadedPlan | None = None  # in the latency lane
    lacks_plan: bool = False  # and could get one
    batched: LoadedPlan | None = None
    packing: Packing | None = None
    padded_to: Sequence[int] = ()  # the lengths that its sequences are costed at

    def lease(self) -> Lease:
        """Keeps its plans loaded."""
        lease = self.batched.leases.take() if self.batched else None
        return self.plan.leases.take(lease) if self.plan else lease or Lease()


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
        self._sequences = facts.findings.sequences
        self._throughput = throughput
        self._fallbacks = fallbacks
        self._plans = plans
        self._revision = plans.revision
        self._batched = plans.batched
        self._routes: dict[_RouteKey, Routes] = {}
        self._shared: dict[_RouteKey, list[RunTarget]] = {}

    @property
    def packing(self) -> Packing | None:
        """How its sequences are packed, if a plan or the proof of its padding allows that."""
        if self._sequences and (self._sequences.packing.mask or self._plans.reach.longest):
            return self._sequences.packing
        return None

    @property
    def batchers(self) -> list[Instance]:
        """The throughput lane's instances for the home shape."""
        plans = self._plans.batched.instances if self._plans.batched else ()
        if plans and self._facts.throughput_backend == KERNELS:
            return list(plans)
        planned = {instance.handle for instance in plans}
        return [*plans, *(each for each in self._throughput if each.handle not in planned)]

    def for_inputs(self, inputs: Tensors, max_batch: int | None) -> tuple[Routes, int]:
        """The routes for these inputs, and how many rows they count as."""
        shapes = [inputs[tensor.name].shape for tensor in self._facts.spec.inputs]
        if len(inputs) > len(shapes) and LENGTHS not in inputs:
            return self._overriding_routes(tuple(shapes)), 1
        if self._sequences and (packed := self._for_sequences(inputs, shapes, max_batch)):
            return packed, shapes[0][0]
        rows = shapes[0][0] if self._facts.findings.batching.enabled and shapes[0] else 0
        if rows and (len(shapes) == 1 or all(shape[:1] == (rows,) for shape in shapes)):
            if rows > 1:
                shapes = [(1, *shape[1:]) for shape in shapes]
            return self.for_shape(tuple(shapes), max_batch), rows
        return self.for_shape(tuple(shapes), max_batch), 1

    def for_shape(
        self, signature: Signature, max_batch: int | None, is_packed: bool = False
    ) -> Routes:
        if self._revision != self._plans.revision:
            self._revision = self._plans.revision
            self._routes.clear()
            if self._batched is not self._plans.batched:
                self._batched = self._plans.batched
                self._shared.clear()
        routes = self._routes.get(key := (signature, is_packed, max_batch))
        if routes is None:
            if len(self._routes) >= KEPT_SIGNATURES:
                self.clear()
            routes = self._routes[key] = self._make_routes(*key)
        return routes

    def tokens_in(self, signature: Signature) -> int:
        """What a row of this shape counts as, or 0 if the model's rows are not packed."""
        if not (packing := self.packing):
            return 0
        position = [tensor.name for tensor in self._facts.spec.inputs].index(packing.inputs[0])
        return tokens_by_cost([signature[position][1]], packing)[0]

    def clear(self) -> None:
        """Call after the model's instances or their costs change."""
        self._routes.clear()
        self._shared.clear()

    def _for_sequences(
        self, inputs: Tensors, shapes: Sequence[tuple[int, ...]], max_batch: int | None
    ) -> Routes | None:
        """None unless the inputs are rows of sequences, each of which may run as if alone."""
        if not (self._sequences and (packing := self.packing) and self._facts.home):
            return None
        sizes = {inputs[name].shape[:2] for name in packing.inputs}
        rows, length, *_ = *sizes.pop(), 0, 0
        if sizes or not (rows and length) or any(shape[:1] != (rows,) for shape in shapes):
            return None
        if rows > 1 and not (LENGTHS in inputs or self._facts.findings.batching.enabled):
            return None
        if any(a[2:] != b[2:] for a, b in zip(shapes, self._facts.home, strict=True)):
            return None
        lengths, reach = packing.lengths(inputs), self._plans.reach
        if max(lengths) > self._sequences.longest and self._sequences.is_limit:
            raise BadInput(
                f"The input has {max(lengths)} tokens, and the model takes at most "
                f"{self._sequences.longest}."
            )
        if length > self._sequences.longest and LENGTHS not in inputs:
            return None  # far beyond what was timed by tokens
        if max(lengths) <= reach.longest and (not reach.padded_to or can_pad(inputs, packing)):
            return self.for_shape(_IN_REACH, max_batch, is_packed=True)
        if min(lengths) < length or length <= reach.longest:
            return self.for_shape(_OUT_OF_REACH, max_batch, is_packed=True)
        return self.for_shape(tuple((1, *shape[1:]) for shape in shapes), max_batch, is_packed=True)

    def _overriding_routes(self, signature: Signature) -> Routes:
        """Session-only routes for a request that overrides a default, which plans bake in."""
        targets = [
            self.target(instance, signature, is_rows=False, fallback=OVERRIDING)
            for instance in (*self._throughput, *self._fallbacks)
        ]
        self._check_served(targets)
        return Routes(signature, targets)

    def _check_served(self, targets: Sequence[RunTarget]) -> None:
        if self._facts.shards > 1 and not targets:
            raise BadInput(self._plans.why_none or "")

    def _make_routes(self, asked: Signature, is_packed: bool, max_batch: int | None) -> Routes:
        facts, plans = self._facts, self._plans
        signature = facts.home if asked in (_IN_REACH, _OUT_OF_REACH) and facts.home else asked
        is_suited = asked != _OUT_OF_REACH
        is_rows = is_packed or (
            facts.findings.batching.enabled and all(shape[:1] == (1,) for shape in signature)
        )
        packing = self.packing if is_packed else None
        target = partial(
            self.target, signature=signature, is_rows=is_rows, max_batch=max_batch, packing=packing
        )

        def suits(plan: LoadedPlan | None) -> bool:
            if plan is None or asked != _IN_REACH:
                return plan is not None and is_suited
            return all(instance.reach == plans.reach for instance in plan.instances)

        is_batched = signature == facts.home and suits(plans.batched)
        kind = (_IN_REACH if is_batched else _OUT_OF_REACH) if is_packed else signature
        if (key := (kind, is_packed, max_batch)) not in self._shared:
            why = UNBATCHED if plans.batched and not is_batched else None
            batchers = self.batchers if is_batched else self._throughput
            self._shared[key] = [target(each, fallback=why) for each in batchers]
        shared, batched = self._shared[key], plans.batched if is_batched else None

        if (plan := plans.compiled.get(signature)) and not suits(plan):
            plan, is_suited = None, False
        declined = plans.declined.get(signature)
        is_as_asked = plan or facts.latency_backend == SESSIONS
        is_final = declined is not None and declined.retry is None
        lacks_plan = is_suited and not (is_as_asked or is_final or plans.why_none)
        if not plan and (tiled := self._tiled(signature)):
            plan, tiles = tiled
            latency = [target(instance, signature=tiles) for instance in plan.instances]
        else:
            why = plans.why_not(signature) if is_suited or plans.why_none else UNSUITED
            is_refused = is_final and facts.latency_backend != "auto"
            instances = plan.instances if plan else () if is_refused else self._fallbacks
            latency = [target(each, fallback=None if is_as_asked else why) for each in instances]
        self._check_served(shared)
        padded_to = plans.reach.padded_to if asked == _IN_REACH and (plan or batched) else ()
        return Routes(signature, [*shared, *latency], plan, lacks_plan, batched, packing, padded_to)

    def _tiled(self, signature: Signature) -> tuple[LoadedPlan, Signature] | None:
        """The home plan, if it serves this picture in tiles, and a signature as large as those."""
        home, sizes = self._facts.home or (), self._plans.pictures
        shapes = {
            t.name: shape for t, shape in zip(self._facts.spec.inputs, signature, strict=True)
        }
        if not (sizes and (plan := self._plans.compiled.get(home)) and sizes.accepts(shapes)):
            return None
        tiles = sizes.cost(shapes)
        work = tiles * count_elements(home) * (plan.instances[0].relative_cost or 1)
        if (
            work > MOST_TILED_WORK * count_elements(signature)
            and self._facts.latency_backend == "auto"
        ):
            return None
        return plan, tuple((tiles, *shape) for shape in home)

    def target(
        self,
        instance: Instance,
        signature: Signature,
        is_rows: bool,
        max_batch: int | None = None,
        packing: Packing | None = None,
        fallback: str | None = None,
    ) -> RunTarget:
        max_rows, sizes = instance.batch_sizes(max_batch)
        is_shared = is_rows and instance.handle.worker.mode == "throughput"
        is_same_engine = not instance.report or (
            self._plans.batched and signature == self._facts.home
        )
        speedup = 1.0
        if instance.report and instance.handle.worker.mode == "throughput" and self._throughput:
            ours, theirs = (each.costs(signature) for each in (instance, self._throughput[0]))
            speedup = max(speedup, theirs.profiled_ns(1) / ours.profiled_ns(1))
        return RunTarget(
            instance.handle.worker,
            instance.runner,
            self._costs(instance, signature, packing),
            max_rows if is_shared and self._facts.allows_batching else 1,
            1.0 if is_same_engine else instance.relative_cost,
            is_divisible=is_rows,
            max_tokens=instance.max_tokens if packing else 0,
            speedup=speedup,
            device=instance.device,
            precision=self._facts.spec.precision,
            most_output_bytes=self._facts.most_output_bytes,
            sizes=sizes if is_rows else (),
            packing=packing,
            fallback=fallback,
            has_strings=any(tensor.datatype == "BYTES" for tensor in self._facts.spec.inputs),
        )

    def _costs(
        self, instance: Instance, signature: Signature, packing: Packing | None
    ) -> Estimator:
        if not packing:
            return instance.costs(signature)
        if instance.token_profile is None:  # a plan for this one length
            instance.count_as_tokens(signature, self.tokens_in(signature))
        return instance.token_costs()
