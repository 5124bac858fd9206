"""One call's steps: their requests to the scheduler, and the record of their runs."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic_ns

from msgspec import Struct, structs

from duolane.models.errors import DeadlineExceeded, DeadlineTooTight, DuolaneError, Overloaded
from duolane.models.spec import Tensors
from duolane.server.deployments.leases import Lease
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import BoundPipeline, in_step
from duolane.server.deployments.routes import Routes
from duolane.server.execution.dispatcher import Completion, Dispatcher, OnEnd
from duolane.server.execution.refusals import as_ms
from duolane.server.execution.workers.faults import Unavailable
from duolane.server.inference.call import Call
from duolane.server.inference.model import RUNS_QUEUED, RUNS_QUEUED_WITH_DEADLINE
from duolane.server.inference.pipelines.forecast import Forecast
from duolane.server.inference.submitter import Submitter, request_for
from duolane.server.scheduling.messages import Admitted, Request
from duolane.server.scheduling.pipelines import Promise
from duolane.server.telemetry.steps import ServedStep


class Progress(Struct):
    """How far one step has come."""

    began_ns: int = 0  # the steps before it had ended
    queued_ns: int = 0  # its inputs were made
    ended_ns: int = 0
    rows: int = 0
    runs: list[Completion] = []


class Steps:
    def __init__(
        self,
        dispatcher: Dispatcher,
        submitter: Submitter,
        call: Call,
        pipeline: BoundPipeline,
        chosen: Sequence[Deployment],
        forecast: Forecast,
        promise: Promise | None,
    ) -> None:
        """`chosen` has each step's version or variant. Without a deadline there is no `promise`."""
        self._dispatcher = dispatcher
        self._submitter = submitter
        self._call = call
        self._forecast = forecast
        self._promise = promise
        self.pipeline = pipeline
        self.chosen = chosen
        self.progress = [Progress() for _ in chosen]
        self._queued: dict[int, tuple[Callable[[bool], bool], Lease]] = {}
        if chosen is not pipeline.deployments:
            for variant in chosen:
                call.lease = variant.leases.take(call.lease)

    def submit(self, index: int, inputs: Tensors, on_end: OnEnd, is_quiet: bool) -> None:
        """Queue a step without a task. If it raises or ends with Unavailable, `run` it instead."""
        model, dispatcher = self.chosen[index].model, self._dispatcher
        request, routes = self._request(index, inputs)
        now_ns = self.progress[index].queued_ns
        if model.suspects.until_ns > now_ns:
            raise Unavailable("Its caller may be in quarantine.")
        model.used_ns = now_ns
        at_once = is_quiet and not dispatcher.running
        ended = partial(self._end, index, request, routes, on_end)
        leave = dispatcher.submit(
            request, [inputs], self._call.record.arrived_ns, ended, False, at_once
        )
        self._queued[index] = leave, routes.lease()
        if not at_once:  # others in this turn can share its batch
            asyncio.get_running_loop().call_soon(dispatcher.start_due_runs)

    async def run(
        self,
        index: int,
        runs: Sequence[Tensors],
        items: int = 0,
        trouble: Unavailable | None = None,
    ) -> list[Tensors]:
        """Run a step, even if its model must be loaded again or its caller is in quarantine."""
        model, arrived_ns = self.chosen[index].model, self._call.record.arrived_ns
        window = asyncio.Semaphore(RUNS_QUEUED_WITH_DEADLINE if self._promise else RUNS_QUEUED)

        async def run(inputs: Tensors) -> Tensors:
            async with window:
                request, routes = self._request(index, inputs, len(runs), items)
                done = await self._submitter.run_request(
                    model, request, routes, inputs, arrived_ns, trouble
                )
            self.progress[index].runs.append(done)
            return done.outputs[0]

        if len(runs) == 1:
            return [await run(runs[0])]
        tasks = [asyncio.create_task(run(inputs)) for inputs in runs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def skip(self, index: int) -> None:
        if self._promise:
            self._promise.release(index)

    def give_up(self) -> None:
        """Free the places of the steps that wait, and the time of those that were to come."""
        if self._promise:
            self._promise.release_all()
        while self._queued:
            leave, lease = self._queued.popitem()[1]
            leave(True)
            lease.release()

    def explain(self, index: int, error: DuolaneError) -> DuolaneError:
        """The error for the caller. Once a step has run, it is too late for a refusal."""
        step, promise = self.pipeline.steps[index], self._promise
        is_refusal = isinstance(error, DeadlineTooTight | Overloaded)
        if is_refusal and promise and step.after and (rows := self.progress[index].rows):
            arrived_ns = self._call.record.arrived_ns
            error = DeadlineExceeded(
                f"Its {rows} {'rows' if step.crops_of is None else 'crops'} did not fit in the "
                f"{as_ms(max(0, promise.deadline_ns - monotonic_ns()))} ms that were left: there "
                "were more than usual, or the work before them ran slowly. Send the request again, "
                "or set on_miss=run.",
                predicted_ms=as_ms(promise.finish_ns - arrived_ns),
            )
        return in_step(step.name, error)

    def record(self, expired: bool, is_late: bool = False) -> list[ServedStep]:
        """Each step that has ended, as the answer tells it. Also counts them for later."""
        served, device_ms, pipeline = [], 0.0, self.pipeline
        for index, progress in enumerate(self.progress):
            if progress.ended_ns:
                served.append(step := self._served(index, progress))
                device_ms += step.device_ms
        if self._promise and device_ms:
            pipeline.pipeline.outcomes.note_end(int(1e6 * device_ms), expired, is_late)
        return served

    def as_one(self) -> Completion:
        """The path that ended last, as if it were one run. Its lane is its longest step's.

        The time between its steps is added to the call's preprocessing.
        """
        progress, steps = self.progress, self.pipeline.steps
        before: Sequence[int] = range(len(progress))
        longest, queue_ns, running_ns, paused_ns = None, 0, 0, 0
        ended_ns = max([each.ended_ns for each in progress])
        while before:
            last = before[0]
            for index in before:
                last = index if progress[index].ended_ns >= progress[last].ended_ns else last
            before = steps[last].after
            if progress[last].runs:
                run = _joined(progress[last].runs)
                queue_ns += run.started_ns - progress[last].queued_ns
                running_ns += run.ended_ns - run.started_ns
                paused_ns += run.paused_ns
                longest = run if longest is None or run.run_ns > longest.run_ns else longest
        assert longest, "a first step always runs"
        self._call.record.ready_ns = ended_ns - running_ns - queue_ns
        finish_ns = self._promise.finish_ns if self._promise else self._expected_end_ns()
        reason = longest.admitted.reason
        return structs.replace(
            longest,
            request=structs.replace(longest.request, size_bytes=0),  # answers are timed as one size
            admitted=Admitted(longest.target, reason, longest.admitted.wait_ns, finish_ns),
            started_ns=ended_ns - running_ns,
            ended_ns=ended_ns,
            paused_ns=paused_ns,
        )

    def _expected_end_ns(self) -> int:
        """Without a deadline nothing is planned, so this is what the last step was told."""
        return max([run.admitted.finish_ns for each in self.progress for run in each.runs])

    def _request(
        self, index: int, inputs: Tensors, runs: int = 1, items: int = 0
    ) -> tuple[Request, Routes]:
        call, progress, promise = self._call, self.progress[index], self._promise
        request, routes = request_for(call, chosen := self.chosen[index], inputs, 0)
        now_ns, is_first = monotonic_ns(), not progress.queued_ns
        if is_first:
            progress.queued_ns, progress.rows = now_ns, items or request.rows
            self._forecast.note(index, chosen, routes, runs * request.size, items, now_ns)
        if self.pipeline.steps[index].after or not is_first:
            request = structs.replace(request, continues=True, queue_timeout_ns=0)
        elif timeout_ns := self.pipeline.config.queue_timeout_ns(call.sla.priority):
            request = structs.replace(
                request, queue_timeout_ns=0 if request.run_late else timeout_ns
            )
        if promise:
            promise.release(index)
            request = self._dispatcher.pipelines.place(promise, index, request, now_ns, runs)
        return request, routes

    def _end(
        self,
        index: int,
        request: Request,
        routes: Routes,
        on_end: OnEnd,
        end: Completion | DuolaneError,
    ) -> None:
        if queued := self._queued.pop(index, None):  # or the call has ended meanwhile
            queued[1].release()
            self._submitter.learn(self.chosen[index].model, request, routes, end)
            if isinstance(end, Completion):
                self.progress[index].runs.append(end)
            on_end(end)

    def _served(self, index: int, progress: Progress) -> ServedStep:
        step, began_ns, queued_ns = (
            self.pipeline.steps[index],
            progress.began_ns,
            progress.queued_ns,
        )
        named = step.name, step.model, step.version, progress.rows
        started_ms = (began_ns - self._call.record.arrived_ns) // 1000 / 1000
        if not progress.runs:
            self.pipeline.history[index].runs.append((None, 0, 0))
            return ServedStep(*named, started_ms, 0, 0, 0, 0, 0, 0, 0, 0)
        run, device_ns = _joined(progress.runs), 0
        for each in progress.runs:
            busy_ns = each.ended_ns - each.started_ns - each.paused_ns
            device_ns += busy_ns * each.request.size // (each.batch_tokens or each.batch_rows)
        request, target = run.request, run.target
        run_ns = run.ended_ns - run.started_ns - run.paused_ns
        self.pipeline.history[index].runs.append((target.worker.mode, progress.rows, run_ns))
        step.deployment.usage.count_answers(
            run, 1, progress.rows, began_ns, queued_ns, run.ended_ns
        )
        return ServedStep(  # by position, which is much faster than by name
            *named,
            started_ms,
            (queued_ns - began_ns) // 1000 / 1000,
            (run.started_ns - queued_ns) // 1000 / 1000,
            run_ns // 1000 / 1000,
            run.paused_ns // 1000 / 1000,
            (run.ended_ns - began_ns) // 1000 / 1000,
            device_ns // 1000 / 1000,
            request.share_ns * len(progress.runs) // 1000 / 1000,
            run.batch_rows,
            target.worker.mode,
            target.device.backend,
            target.device.name,
            target.precision,
            run.admitted.reason,
            target.fallback,
        )


def _joined(runs: Sequence[Completion]) -> Completion:
    """A step's runs as one. The time between them counts as a pause."""
    if len(runs) == 1:
        return runs[0]
    started_ns, ended_ns = min(run.started_ns for run in runs), max(run.ended_ns for run in runs)
    busy_ns = sum(run.ended_ns - run.started_ns - run.paused_ns for run in runs)
    paused_ns = max(0, ended_ns - started_ns - busy_ns)
    return structs.replace(
        runs[0], started_ns=started_ns, ended_ns=ended_ns, paused_ns=paused_ns, run_ns=busy_ns
    )
