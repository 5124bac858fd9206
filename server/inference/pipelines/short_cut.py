"""A short cut on an idle server, for one row through models that cost less than the trip to them.

The whole pipeline is then one run of one worker. There is nobody to share a batch with, and nothing
to reserve time against. If anything goes wrong, the call takes the usual way, step by step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from msgspec import Struct, structs

from duolane.backends.catalog import SESSIONS
from duolane.models.errors import DuolaneError
from duolane.models.spec import VARIABLE, Shape, Tensors
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.pipelines.pipeline import BoundPipeline
from duolane.server.deployments.pipelines.wiring import Step
from duolane.server.deployments.routes import Routes
from duolane.server.execution.dispatcher import Completion, Dispatcher, RunTarget, request_ids
from duolane.server.execution.workers.chain import TIMES, Chain, Link
from duolane.server.execution.workers.faults import Interrupted
from duolane.server.inference.call import Call, Responder
from duolane.server.inference.model import QUICK_RUN_NS
from duolane.server.inference.submitter import allowed_ns
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.policy import TIGHT_RUNS
from duolane.server.telemetry.steps import ServedStep

# Takes a call the usual way. It is told if the worker died, since the first step gets the blame.
UsualWay = Callable[[Call, Tensors, Interrupted | None], None]


class _Way(Struct, frozen=True):
    """How a pipeline runs as a chain, for as long as its steps have these routes."""

    routes: Sequence[Routes]
    targets: Sequence[RunTarget] = ()
    whole: RunTarget | None = None  # None if it cannot
    shapes: dict[str, Shape] = {}


class ShortCut:
    def __init__(self, dispatcher: Dispatcher, responder: Responder, usual_way: UsualWay) -> None:
        self._dispatcher = dispatcher
        self._responder = responder
        self._usual_way = usual_way
        self._ways: WeakKeyDictionary[BoundPipeline, _Way] = WeakKeyDictionary()

    def takes(self, call: Call, pipeline: BoundPipeline, inputs: Tensors) -> bool:
        """Start the call, or return False."""
        sla, dispatcher, now_ns = call.sla, self._dispatcher, call.record.ready_ns
        if dispatcher.running or sla.precision or sla.mode == "latency":
            return False
        way, whole_ns = self._way(pipeline), allowed_ns(call)
        if not way.whole or 0 < whole_ns < TIGHT_RUNS * QUICK_RUN_NS:
            return False
        size_bytes, process = 0, dispatcher.process(way.whole)
        for name, tensor in inputs.items():
            if tensor.shape != way.shapes[name]:
                return False
            size_bytes += tensor.nbytes
        for model, target in zip(pipeline.own_models, way.targets, strict=True):
            if model.suspects.until_ns > now_ns or not process.can_run(target.runner):
                return False
        arrived_ns = call.record.arrived_ns
        request = Request(
            id=next(request_ids),
            model=pipeline.id,
            routes=(way.whole,),
            size_bytes=size_bytes,
            deadline_ns=arrived_ns + whole_ns if whole_ns else None,
            allowed_ns=whole_ns,
            mode=sla.mode,
            priority=sla.priority,
            callers=(call.hold.caller,),
        )
        lease = Lease()
        for routes in way.routes:
            lease = routes.batched.leases.take(lease) if routes.batched else lease
        on_end = partial(self._end, call, pipeline, way, inputs, lease)
        try:
            dispatcher.submit(request, [inputs], arrived_ns, on_end, False, True)
        except DuolaneError:
            lease.release()
            return False
        return True

    def _way(self, pipeline: BoundPipeline) -> _Way:
        routes = [step.usual_routes for step in pipeline.steps]
        way = self._ways.get(pipeline)
        if way is None or way.routes != routes:
            way = self._ways[pipeline] = _find_way(pipeline, routes)
        return way

    def _end(
        self,
        call: Call,
        pipeline: BoundPipeline,
        way: _Way,
        inputs: Tensors,
        lease: Lease,
        end: Completion | DuolaneError,
    ) -> None:
        lease.release()
        if not call.on_end:
            return
        if not isinstance(end, Completion):
            self._usual_way(call, inputs, end if isinstance(end, Interrupted) else None)
            return
        outputs = dict(end.outputs[0])
        call.record.rows = 1
        call.record.steps = _served(call, pipeline, way, end, outputs.pop(TIMES).tolist())
        self._responder.answer([call], [outputs], end)


def _find_way(pipeline: BoundPipeline, routes: Sequence[Routes]) -> _Way:
    steps, targets = pipeline.steps, [each.targets[0] for each in routes if each.targets]
    if len(targets) < len(steps) or not all(map(_is_plain, steps, targets)):
        return _Way(routes)
    first, run_ns = targets[0], sum(target.costs.profiled_ns(1) for target in targets)
    if run_ns > QUICK_RUN_NS or any(target.worker != first.worker for target in targets):
        return _Way(routes)
    links = []
    shapes: dict[str, Shape] = {}
    for step, target, each in zip(steps, targets, routes, strict=True):
        sources = {name: (source.step, source.name) for name, source in step.inputs.items()}
        own = dict(zip([t.name for t in step.deployment.spec.inputs], each.signature, strict=True))
        links.append(Link(target.runner, target.sizes, sources, own))
        shapes |= {name: own[key] for key, name in step.from_request.items()}
    outputs = {name: (s.step, s.name) for name, (s, _) in pipeline.wiring.outputs.items()}
    trip_ns = max(0, first.costs.fastest_ns(1) - first.costs.profiled_ns(1))
    costs, chain = Estimator({1: run_ns}, trip_ns), Chain(tuple(links), outputs)
    return _Way(routes, targets, replace(first, costs=costs, max_rows=1, chain=chain), shapes)


def _is_plain(step: Step, target: RunTarget) -> bool:
    """Whether one row of the request is sure to cost the step what was timed."""
    facts = step.deployment.model.facts
    is_fixed = all(VARIABLE not in (tensor.shape or [VARIABLE]) for tensor in facts.spec.inputs)
    return (
        bool(facts.home)
        and (is_fixed or (facts.findings.batching.enabled and not facts.has_variable_shapes))
        and len(step.inputs) == len(facts.spec.inputs)
        and target.worker.mode == "throughput"
        and target.device.kind == "cpu"
        and not target.has_strings
    )


def _served(
    call: Call, pipeline: BoundPipeline, way: _Way, run: Completion, times_ns: Sequence[int]
) -> list[ServedStep]:
    served, at_ns, rest_ns = [], run.started_ns, sum(times_ns)
    arrived_ns, deadline_ns = call.record.arrived_ns, run.request.deadline_ns
    for index, step in enumerate(pipeline.steps):
        target, model, run_ns = way.targets[index], pipeline.own_models[index], times_ns[index]
        device, run_ms = target.device, run_ns // 1000 / 1000
        share_ns = max(0, deadline_ns - at_ns) * run_ns // (rest_ns or 1) if deadline_ns else 0
        named = step.name, step.model, step.version, 1, (at_ns - arrived_ns) // 1000 / 1000
        times = 0, 0, run_ms, 0, run_ms, run_ms, share_ns // 1000 / 1000
        lane = "throughput", device.backend, device.name, target.precision
        served.append(ServedStep(*named, *times, 1, *lane, run.admitted.reason, target.fallback))
        own = structs.replace(run, started_ns=at_ns, ended_ns=(ended_ns := at_ns + run_ns))
        step.deployment.usage.count_answers(own, 1, 1, at_ns, at_ns, ended_ns)
        pipeline.history[index].runs.append(("throughput", 1, run_ns))
        model.used_ns = ended_ns
        if device.backend == SESSIONS:
            model.session_used_ns = ended_ns
        at_ns, rest_ns = ended_ns, rest_ns - run_ns
    return served
