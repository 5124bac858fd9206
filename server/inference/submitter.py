"""Turning a call into a request for the scheduler, in the precision that suits it."""

from math import ceil, inf

from msgspec import structs

from duolane.backends.catalog import SESSIONS
from duolane.backends.sequences import LENGTHS
from duolane.models.errors import BadInput, DuolaneError
from duolane.models.spec import Tensors
from duolane.server.deployments.faults.recovery import Recovery
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.planner import Planner
from duolane.server.deployments.routes import Routes
from duolane.server.execution.batching import tokens_by_cost
from duolane.server.execution.dispatcher import Completion, Dispatcher, request_ids
from duolane.server.execution.workers.faults import Unavailable
from duolane.server.inference.call import Call
from duolane.server.scheduling.messages import Request

NEAR_MISS = 2  # a refusal within this factor of the deadline has the model timed again

MOST_ACCURATE_FIRST = ("fp16", "int8")


class Submitter:
    def __init__(self, dispatcher: Dispatcher, planner: Planner, recovery: Recovery) -> None:
        self._dispatcher = dispatcher
        self._planner = planner
        self._recovery = recovery

    def choose(
        self,
        call: Call,
        inputs: Tensors,
        decode_ns: int,
        rows: int = 0,
        still_ns: int = 0,
    ) -> Deployment:
        """Pick the version or one of its variants. Pass `rows` if `inputs` is only a part."""
        found = candidates(call)
        if len(inputs) > len(call.deployment.spec.inputs) + (LENGTHS in inputs):
            if found[0] is not call.deployment:
                raise BadInput("A variant's default values are fixed. Leave `precision` out.")
            return call.deployment
        chosen = found[0]
        for deployment in found if len(found) > 1 else ():
            request, _ = request_for(call, deployment, inputs, decode_ns, still_ns)
            if rows and not request.tokens:
                request = structs.replace(request, rows=rows)
            if self._recovery.is_within_reach(deployment.model, request):
                chosen = deployment
                if deployment is found[-1] or self._dispatcher.can_afford(request, deployment.id):
                    break
        return chosen

    def is_within_reach(self, model: LoadedModel, request: Request) -> bool:
        """Whether the model is in memory, or can be in time. If not, it starts to load."""
        return self._recovery.is_within_reach(model, request)

    def screen(self, call: Call, blank: Tensors, rows: int, decode_ns: int, still_ns: int) -> None:
        """Refuse early, before `still_ns` more are spent on decoding, if the call cannot fit."""
        deployment = self.choose(call, blank, decode_ns, rows, still_ns)
        request, _ = request_for(call, deployment, blank, decode_ns, still_ns)
        self._dispatcher.screen(structs.replace(request, rows=rows), call.record.arrived_ns)

    async def run(
        self,
        call: Call,
        deployment: Deployment,
        inputs: Tensors,
        decode_ns: int,
        is_first: bool = True,
        trouble: Unavailable | None = None,
    ) -> Completion:
        """Run it, even if its model must be loaded again or its caller is in quarantine."""
        request, routes = request_for(call, deployment, inputs, decode_ns)
        if not is_first:  # a later run waits behind the call's own, so it has no timeout
            request = structs.replace(request, queue_timeout_ns=0)
        model, arrived_ns = deployment.model, call.record.arrived_ns
        return await self.run_request(model, request, routes, inputs, arrived_ns, trouble)

    async def run_request(
        self,
        model: LoadedModel,
        request: Request,
        routes: Routes,
        inputs: Tensors,
        arrived_ns: int,
        trouble: Unavailable | None,
    ) -> Completion:
        model.note_use()
        with routes.lease():
            try:
                done = await self._recovery.run(model, request, inputs, arrived_ns, trouble)
            except DuolaneError as error:
                self.learn(model, request, routes, error)
                raise
        self.learn(model, request, routes, done)
        return done

    def learn(
        self, model: LoadedModel, request: Request, routes: Routes, end: Completion | DuolaneError
    ) -> None:
        """Use a request's outcome to ask for a plan for its shape, or for new timings."""
        if isinstance(end, Completion):
            if end.target.device.backend == SESSIONS:
                model.session_used_ns = end.ended_ns
            if end.target.worker.mode != "latency":
                return
            if routes.plan:
                routes.plan.note_use()
            if routes.lacks_plan and end.admitted.reason in ("tight", "pinned"):
                self._planner.want(model, routes.signature)
        # If its costs are too high after all, refused requests will never show it.
        elif end.details.get("fastest_ms", inf) * 1e6 < NEAR_MISS * request.allowed_ns:
            model.doubt_costs()


def candidates(call: Call, has_promise: bool = False) -> list[Deployment]:
    """What the call may run on, the most accurate first."""
    full, precision = call.deployment, call.sla.precision
    if precision is None or precision == full.precision:
        return [full]
    if precision == "auto":
        variants = [full.variants.get(each) for each in MOST_ACCURATE_FIRST]
        cheaper = [v for v in variants if v and v.suits_auto and not v.model.why_closed]
        return [full, *cheaper] if has_promise or allowed_ns(call) else [full]
    if variant := full.variants.get(precision):
        return [variant]
    advice = ""
    if precision in MOST_ACCURATE_FIRST and full.precision == "fp32":
        query = "" if precision == "int8" else f"?precision={precision}"
        advice = f" POST /models/{call.record.model}/quantize{query} makes one."
    raise BadInput(f"This version has no {precision} variant: it runs in {full.precision}.{advice}")


def allowed_ns(call: Call) -> int:
    """The call's deadline as a duration, or 0 for none."""
    default_ms = call.deployment.config.deadline_ms
    return ceil(1e6 * (default_ms if call.sla.deadline_ms is None else call.sla.deadline_ms))


def request_for(
    call: Call, deployment: Deployment, inputs: Tensors, decode_ns: int, still_ns: int = 0
) -> tuple[Request, Routes]:
    routes, rows = deployment.model.routes.for_inputs(inputs, deployment.config.max_batch)
    if call.sla.mode and all(target.worker.mode != call.sla.mode for target in routes.targets):
        reason = deployment.model.plans.why_not(routes.signature)
        raise BadInput(f"The latency lane cannot run these shapes: leave `mode` out. {reason}")
    size_bytes = 0
    for tensor in inputs.values():
        size_bytes += tensor.nbytes
    packing = routes.packing
    row_tokens = (
        tokens_by_cost(packing.lengths(inputs), packing, routes.padded_to) if packing else ()
    )
    whole_ns = allowed_ns(call)
    answering = call.deployment.handling.answering
    after_ns = answering.usual_ns(size_bytes, call.record.received_ns) if whole_ns else 0
    request = Request(
        id=next(request_ids),
        model=call.deployment.id,  # variants take from their version's share of a device
        routes=routes.targets,
        rows=rows,
        size_bytes=size_bytes,
        deadline_ns=call.record.arrived_ns + whole_ns - after_ns - still_ns if whole_ns else None,
        allowed_ns=whole_ns,
        handling_ns=decode_ns + after_ns,
        mode=call.sla.mode,
        run_late=call.sla.run_late,
        priority=call.sla.priority,
        callers=(call.hold.caller,),
        queue_timeout_ns=0
        if call.sla.run_late
        else deployment.config.queue_timeout_ns(call.sla.priority),
        row_tokens=row_tokens,
        tokens=sum(row_tokens),
    )
    return request, routes
