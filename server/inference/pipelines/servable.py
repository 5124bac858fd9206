"""Admits a call to a pipeline, as a whole or not at all, and starts its run."""

from collections.abc import Sequence
from time import monotonic_ns
from typing import cast

from msgspec import structs

from duolane.models.errors import BadInput, DuolaneError, Overloaded
from duolane.models.processing.media import Images, Media
from duolane.models.spec import Tensors
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import PICTURES, BoundPipeline, in_step
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.refusals import as_ms, refusal
from duolane.server.execution.workers.faults import Interrupted
from duolane.server.inference.call import Call, Responder
from duolane.server.inference.model import WAKE_RETRY_MS
from duolane.server.inference.pipelines.forecast import Forecast
from duolane.server.inference.pipelines.run import MediaRun, TensorRun
from duolane.server.inference.pipelines.short_cut import ShortCut
from duolane.server.inference.pipelines.steps import Steps
from duolane.server.inference.pipelines.values import MediaValues, TensorValues
from duolane.server.inference.preprocessing import Preprocessors
from duolane.server.inference.submitter import MOST_ACCURATE_FIRST, NEAR_MISS, Submitter, allowed_ns
from duolane.server.scheduling.messages import Refused, Request, TooTight
from duolane.server.scheduling.pipelines import Promise
from duolane.server.scheduling.policy import PATIENCE_NS


class PipelineServable:
    def __init__(
        self,
        dispatcher: Dispatcher,
        submitter: Submitter,
        preprocessors: Preprocessors,
        responder: Responder,
    ) -> None:
        self._dispatcher = dispatcher
        self._submitter = submitter
        self._preprocessors = preprocessors
        self._responder = responder
        self._short_cut = ShortCut(dispatcher, responder, self._try_again)

    def submit(self, call: Call, inputs: Tensors | Media) -> None:
        pipeline = cast(BoundPipeline, call.deployment)
        call.record.ready_ns = monotonic_ns()
        if pipeline.has_crops and not isinstance(inputs, Media):
            inputs = Images(inputs[PICTURES.name].tolist())
        if isinstance(inputs, Media):
            pipeline.interpreter.reader(inputs)  # raises unless all its first steps take these
        elif pipeline.pools_embeddings:
            raise BadInput("This pipeline passes on an `embedding`, so send pictures or texts.")
        elif self._short_cut.takes(call, pipeline, inputs):
            return
        self._start(call, pipeline, inputs)

    def _try_again(self, call: Call, inputs: Tensors, death: Interrupted | None) -> None:
        try:
            self._start(call, cast(BoundPipeline, call.deployment), inputs, death)
        except Exception as error:
            self._responder.fail(call, error)

    def _start(
        self,
        call: Call,
        pipeline: BoundPipeline,
        inputs: Tensors | Media,
        death: Interrupted | None = None,
    ) -> None:
        record = call.record
        forecast, whole_ns = Forecast(pipeline, inputs, call.hold.caller), allowed_ns(call)
        record.rows, due_ns = forecast.rows, record.arrived_ns + (whole_ns or PATIENCE_NS)
        options, promise = _precisions(pipeline, call.sla.precision), None
        chosen = options[0]
        if whole_ns:
            wait_ns = self._preprocessors.wait_ns(due_ns) if isinstance(inputs, Media) else 0
            chosen, promise = self._admit(call, pipeline, forecast, options, wait_ns)
        steps = Steps(self._dispatcher, self._submitter, call, pipeline, chosen, forecast, promise)
        if isinstance(inputs, Media):
            values = MediaValues(pipeline, call, inputs, self._preprocessors, due_ns)
            MediaRun(call, steps, self._responder, values).start()
        else:
            TensorRun(call, steps, self._responder, TensorValues(pipeline, inputs), death).start()

    def _admit(
        self,
        call: Call,
        pipeline: BoundPipeline,
        forecast: Forecast,
        options: Sequence[Sequence[Deployment]],
        wait_ns: int,
    ) -> tuple[Sequence[Deployment], Promise]:
        record, sla, whole_ns = call.record, call.sla, allowed_ns(call)
        now_ns, outcomes = monotonic_ns(), pipeline.pipeline.outcomes
        after_ns = pipeline.handling.answering.usual_ns(0, now_ns)
        refused: Refused | DuolaneError
        for chosen in options:
            whole = Request(
                id=-1,
                model=pipeline.id,
                routes=(),
                deadline_ns=record.arrived_ns + whole_ns - after_ns,
                allowed_ns=whole_ns,
                handling_ns=after_ns,
                mode=sla.mode,
                run_late=sla.run_late and chosen is options[-1],
                priority=sla.priority,
            )
            stages = forecast.stages(chosen, sla.mode, wait_ns, now_ns)
            verdict = self._dispatcher.pipelines.admit(whole, stages, now_ns, outcomes.caution)
            if not isinstance(verdict, Promise):
                refused = verdict
                forecast.forget_stale(chosen, now_ns)
            elif absence := self._absence(pipeline, chosen, whole, verdict, now_ns):
                refused = absence
                verdict.release_all()
            else:
                outcomes.note_verdict(None)
                return chosen, verdict
        if isinstance(refused, DuolaneError):
            raise refused
        outcomes.note_verdict(refused)
        if isinstance(refused, TooTight) and refused.fastest_ns < NEAR_MISS * whole_ns:
            for deployment in chosen:  # if their costs are too high, refusals will never show it
                deployment.model.doubt_costs()
        raise refusal(refused, whole, record.arrived_ns)

    def _absence(
        self,
        pipeline: BoundPipeline,
        chosen: Sequence[Deployment],
        whole: Request,
        promise: Promise,
        now_ns: int,
    ) -> DuolaneError | None:
        """A refusal, if a step's model is out of memory for longer than the plan can spare."""
        due_ns, absent = now_ns + promise.deadline_ns - promise.finish_ns, []
        for step, deployment, stage in zip(pipeline.steps, chosen, promise.stages, strict=True):
            run_ns = min([route.costs.usual_ns(1) for route in stage.routes])
            request = structs.replace(whole, routes=stage.routes, deadline_ns=due_ns + run_ns)
            if not self._submitter.is_within_reach(deployment.model, request):
                absent.append(step.name)  # and the others start to load too
        if not absent:
            return None
        error = Overloaded(
            "Its model is being loaded again: it had left memory (--memory-budget-mib, "
            "--idle-version-s), or a worker is stuck or being replaced. Nothing has run. Retry.",
            predicted_ms=as_ms(whole.allowed_ns) + WAKE_RETRY_MS,
            retry_after_ms=WAKE_RETRY_MS,
        )
        return in_step(absent[0], error)


def _precisions(pipeline: BoundPipeline, precision: str | None) -> list[Sequence[Deployment]]:
    """What the steps may run on, the most accurate first. One without the variant stays."""
    full = pipeline.deployments
    if precision is None or precision == pipeline.precision:
        return [full]
    if precision != "auto":
        chosen = [each.variants.get(precision, each) for each in full]
        if all(each.precision != precision for each in chosen):
            raise BadInput(f"No step of this pipeline has a variant in {precision}.")
        return [chosen]
    options: list[Sequence[Deployment]] = [full]
    for name in MOST_ACCURATE_FIRST:
        variants = [each.variants.get(name) for each in full]
        cheaper = [
            variant if variant and variant.suits_auto and not variant.model.why_closed else other
            for variant, other in zip(variants, options[-1], strict=True)
        ]
        if cheaper != options[-1]:
            options.append(cheaper)
    return options
