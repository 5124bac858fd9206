"""Gives the scheduler a clock, and carries its actions out on the workers."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns
from typing import TypeAlias, cast

from msgspec import Struct, structs

from duolane.backends.base import Device, is_host
from duolane.backends.sequences import Packing
from duolane.models.errors import (
    DuolaneError,
)
from duolane.models.spec import Tensors
from duolane.server.background import Signal
from duolane.server.execution.batching import (
    check_output_size,
    check_rows,
    join_pieces,
    size_of,
    split,
)
from duolane.server.execution.pool import WorkerPool
from duolane.server.execution.refusals import expiry, failed_trial, queue_timeout, refusal
from duolane.server.execution.workers.chain import Chain
from duolane.server.execution.workers.faults import Interrupted, Unavailable, Withdrawn
from duolane.server.execution.workers.process import OnRan, Work, WorkerProcess, as_run_error
from duolane.server.scheduling.messages import (
    Admitted,
    Displace,
    Expire,
    Mode,
    Pause,
    Request,
    Resume,
    Route,
    Start,
    Worker,
)
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.sequences import StartStep, StepRoute, TokenSequence, Unpromised
from duolane.server.scheduling.timeline import NEVER, Batch

request_ids = itertools.count()

# A run was disturbed if its threads waited for a processor for more than this part of it, beyond
# what it takes to wake them.
DISTURBING_SHARE = 0.1
WAKING_NS = 200_000

# Copying a string costs about as much as copying this many bytes of numbers.
STRING_BYTES = 1024

SPIN_NS = 400_000  # an idle server waits for a run this short without sleeping


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class RunTarget(Route):
    """A route, with what the scheduler need not know about it."""

    device: Device
    precision: str = "fp32"
    most_output_bytes: int = 0  # per request; 0 is no limit
    sizes: tuple[int, ...] = ()  # see `run_in_sizes`
    packing: Packing | None = None  # if its rows are sequences, whose costs go by tokens
    fallback: str | None = None  # why this is not the lane's own backend
    has_strings: bool = False  # among its inputs
    chain: Chain | None = None  # if the run is of several models, of which `runner` is the first


class Completion(Struct, frozen=True):
    outputs: Sequence[Tensors]  # for each of its members
    request: Request
    target: RunTarget
    admitted: Admitted
    batch_rows: int
    started_ns: int
    ended_ns: int
    paused_ns: int
    run_ns: int  # by the worker's clock, without the trip there and back
    delay_ns: int | None = None  # see `Ran`. Known only of a run that was watched
    batch_tokens: int = 0


_Ran: TypeAlias = tuple[int, int, int, int | None]  # Completion's times; run_ns 0 if failed
OnEnd: TypeAlias = Callable[[Completion | DuolaneError], None]
OnStep: TypeAlias = Callable[[Tensors | DuolaneError], list[int]]  # gives the step's tokens


class EndedRun(Struct, frozen=True):
    """Any run on a worker, the server's own warm-ups and timings included."""

    target: RunTarget
    requests: Sequence[Request]
    started_ns: int
    ended_ns: int
    paused_ns: int  # while the latency lane ran on the same hardware
    failed: bool

    @property
    def busy_ns(self) -> int:
        return self.ended_ns - self.started_ns - self.paused_ns


class _Pieces(Struct):
    """The progress of a request that runs in pieces."""

    started_ns: int
    started_rows: int = 0
    ended_rows: int = 0
    outputs: list[Tensors] = []
    output_bytes: int = 0
    ran_ns: int = 0


class _Job(Struct):
    request: Request
    members: Sequence[Tensors]  # the inputs of each request that it stands for
    arrived_ns: int
    admitted: Admitted
    on_end: OnEnd | None  # None once it has ended
    is_watched: bool
    pieces: _Pieces | None = None
    timers: tuple[asyncio.Handle, ...] = ()

    def end(self) -> OnEnd | None:
        """Mark the job ended, and return its callback, or None if it had already ended."""
        for timer in self.timers:
            timer.cancel()
        on_end, self.on_end, self.timers = self.on_end, None, ()
        return on_end

    def fail(self, error: DuolaneError) -> None:
        if on_end := self.end():  # later, since the scheduler's actions may be half carried out
            asyncio.get_running_loop().call_soon(on_end, error)


def senders_of(run: Batch) -> set[tuple[int, str]]:
    """The (model, caller) pairs in a batch."""
    return {(t.request.model, caller) for t in run.tickets for caller in t.request.callers}


def was_disturbed(run_ns: int, delay_ns: int) -> bool:
    return delay_ns > DISTURBING_SHARE * run_ns + WAKING_NS


class Dispatcher:
    def __init__(self, pool: WorkerPool, limits: QueueLimits) -> None:
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(pool.workers, limits)
        self.pipelines = self._scheduler.pipelines
        self._processes = {handle.worker.id: handle.process for handle in pool.handles}
        self._workers = pool.workers
        self._waiting: dict[int, _Job] = {}
        self._timer: asyncio.Handle | None = None
        self._timer_ns = NEVER
        self.running = 0
        self.batches = 0
        # Read by background work, which pauses while the lanes use the host's cores.
        self.runs_on_host: dict[Mode, int] = {"latency": 0, "throughput": 0}
        self.last_run_ns = 0
        self.run_started: Signal[[]] = Signal()
        self.run_ended: Signal[[EndedRun]] = Signal()
        self.step_due: Signal[[StartStep]] = Signal()  # its listener calls `run_step`

    @property
    def waiting(self) -> int:
        return self._scheduler.waiting

    def screen(self, request: Request, arrived_ns: int) -> None:
        """Raise the refusal that `run` would, before any time is spent on making the inputs."""
        if refused := self._scheduler.screen(request, monotonic_ns()):
            raise refusal(refused, request, arrived_ns)

    def can_afford(self, request: Request, deployment: int) -> bool:
        return self._scheduler.can_afford(request, deployment, monotonic_ns())

    def backlog_ns(self, route: Route) -> int:
        return self._scheduler.backlog_ns(route.worker, monotonic_ns())

    def slack_ns(self, worker: Worker) -> int:
        return self._scheduler.slack_ns(worker)

    def process(self, route: Route) -> WorkerProcess:
        return self._processes[route.worker.id]

    def submit(
        self,
        request: Request,
        members: Sequence[Tensors],
        arrived_ns: int,
        on_end: OnEnd,
        is_watched: bool = False,
        at_once: bool = False,
    ) -> Callable[[bool], bool]:
        """Admit a request, or raise why not. Returns a function that cancels it.

        It starts at the next `start_due_runs`, so that several can be submitted to share a batch.
        With `at_once`, it starts now if the server is idle.
        `on_end` is called once, later: with Unavailable if one of its routes closes meanwhile.
        Several `members` must have one shape, and an entry each in `request.callers`.
        """
        for route in request.routes:
            if not self._processes[route.worker.id].can_run(route.runner):
                raise Unavailable("The model is being loaded again.")
        now_ns = monotonic_ns()
        if at_once and (started := self._scheduler.start_if_idle(request, now_ns)):
            job = _Job(request, members, arrived_ns, started, on_end, is_watched)
            self._start_batch(cast(RunTarget, started.route), [job], now_ns)
            if started.finish_ns - now_ns < SPIN_NS:
                self._loop.call_soon(self.process(started.route).spin, now_ns + SPIN_NS)
            return partial(self._cancel, job)
        verdict = self._scheduler.submit(request, now_ns)
        if not isinstance(verdict, Admitted):
            raise refusal(verdict, request, arrived_ns)
        job = self._waiting[request.id] = _Job(
            request, members, arrived_ns, verdict, on_end, is_watched or verdict.is_trial
        )
        if verdict.is_trial and request.deadline_ns is not None:
            left_s = (request.deadline_ns - now_ns) / 1e9
            job.timers += (self._loop.call_later(left_s, self._end_trial, job),)
        if limit_ns := request.queue_timeout_ns:
            job.timers += (self._loop.call_later(limit_ns / 1e9, self._time_out, job),)
        if at_once or verdict.route.max_rows == 1 or verdict.is_trial:
            self._poll(now_ns)
        return partial(self._cancel, job)

    def start_due_runs(self) -> None:
        self._poll(monotonic_ns())

    async def run(
        self, request: Request, inputs: Tensors, arrived_ns: int, is_watched: bool = False
    ) -> Completion:
        """As `submit`, for a coroutine. Cancelling it frees the request's place."""
        ended: asyncio.Future[Completion] = self._loop.create_future()
        cancel = self.submit(request, [inputs], arrived_ns, partial(_settle, ended), is_watched)
        self._loop.call_soon(self.start_due_runs)  # others in this turn can share its batch
        try:
            return await ended
        finally:
            cancel(True)

    def admit(self, sequence: TokenSequence, routes: Sequence[StepRoute]) -> Unpromised | None:
        """Admit a generation. Its steps begin at the next `start_due_runs`."""
        return self._scheduler.admit(sequence, routes, monotonic_ns())

    def release(self, sequence: TokenSequence) -> None:
        self._scheduler.end(sequence, monotonic_ns())
        self._loop.call_soon(self.start_due_runs)

    def run_step(self, step: StartStep, inputs: Tensors, on_step: OnStep) -> None:
        now_ns = monotonic_ns()
        on_ran = partial(self._finish_step, step, on_step, now_ns)
        self._start(cast(RunTarget, step.route), [inputs], 0, 0, False, on_ran, now_ns)

    def queued_runners(self) -> set[int]:
        return {job.admitted.route.runner for job in self._waiting.values()}

    def withdraw(self, is_closed: Callable[[Route], bool], why: str) -> None:
        """Fail the requests queued on these routes with Withdrawn, so that they are retried."""
        self._withdraw(lambda job: is_closed(job.admitted.route), why)

    def withdraw_like(self, run: Batch, why: str) -> None:
        """Withdraw every queued request with the same model and caller as one in `run`."""
        senders = senders_of(run)

        def is_alike(job: _Job) -> bool:
            return any((job.request.model, caller) in senders for caller in job.request.callers)

        self._withdraw(is_alike, why)

    def _withdraw(self, is_chosen: Callable[[_Job], bool], why: str) -> None:
        for id in [id for id, job in self._waiting.items() if is_chosen(job)]:
            job = self._waiting[id]
            is_running = job.pieces and job.pieces.started_rows > job.pieces.ended_rows
            if is_running and self.process(job.admitted.route).unstuck.is_set():
                continue  # its running piece will report the worker's fate
            if self._scheduler.cancel(id):  # or it is evicted, and the next poll will say so
                self._waiting.pop(id).fail(Withdrawn(why))
        self._loop.call_soon(self.start_due_runs)

    def current_run(self, worker: Worker) -> Batch | None:
        return self._scheduler.started(worker)

    def sideline(self, worker: Worker) -> None:
        """Withdraw a stuck worker's queue, and free its device for the other lane."""
        why = "A worker process is stuck."
        self.withdraw(lambda route: route.worker.id == worker.id, why)
        if run := self.current_run(worker):
            self.withdraw_like(run, why)
        self._scheduler.sideline(worker, monotonic_ns())

    def forget(self, model: int) -> None:
        self._scheduler.forget(model)

    def _poll(self, now_ns: int) -> None:
        for action in self._scheduler.poll(now_ns):
            match action:
                case Start(RunTarget() as target, requests, 0):
                    self._start_batch(target, [self._waiting.pop(id) for id in requests], now_ns)
                case Start(RunTarget() as target, [id], rows):
                    self._start_piece(target, self._waiting[id], rows, now_ns)
                case StartStep():
                    self.step_due.emit(action)
                case Pause(worker) | Resume(worker):
                    self._processes[worker.id].set_paused(isinstance(action, Pause))
                case Expire(id):
                    job = self._waiting.pop(id)
                    job.fail(expiry(job.request, job.admitted, job.arrived_ns, now_ns))
                case Displace(id, refused):
                    job = self._waiting.pop(id)
                    job.fail(refusal(refused, job.request, job.arrived_ns))
        if self._scheduler.wake_ns < self._timer_ns:
            if self._timer:
                self._timer.cancel()
            self._timer_ns = self._scheduler.wake_ns
            self._timer = self._loop.call_later((self._timer_ns - now_ns) / 1e9, self._wake)

    def _time_out(self, job: _Job) -> None:
        """Fail a request at its queue timeout, unless only the server's probes are ahead of it."""
        self.start_due_runs()
        if job.pieces or job.request.id not in self._waiting:
            return
        runs = filter(None, map(self.current_run, self._workers))
        if all(ticket.request.is_probe for run in runs for ticket in run.tickets):
            self._loop.call_later(0.001, self._time_out, job)
        elif self._give_up(job):
            job.fail(queue_timeout(job.request))
            self.start_due_runs()

    def _wake(self) -> None:
        self._timer, self._timer_ns = None, NEVER
        self.start_due_runs()

    def _give_up(self, job: _Job) -> bool:
        """Remove a job from the queue. False if it was not queued."""
        if had_place := self._scheduler.cancel(job.request.id):
            del self._waiting[job.request.id]
        return had_place

    def _cancel(self, job: _Job, even_if_running: bool) -> bool:
        """Returns whether it was still waiting. If so, `on_end` is never called."""
        if was_waiting := job.on_end is not None and self._give_up(job):
            self._loop.call_soon(self.start_due_runs)
        if was_waiting or even_if_running:
            job.end()
        return was_waiting

    def _end_trial(self, job: _Job) -> None:
        """Fail a trial run's request at its deadline. The run goes on, to be measured."""
        self._give_up(job)
        job.fail(failed_trial(job.request, job.admitted, job.arrived_ns))
        self.start_due_runs()

    def _start_batch(self, target: RunTarget, jobs: Sequence[_Job], now_ns: int) -> None:
        first = jobs[0]
        members, most_bytes, size_bytes = (
            first.members,
            target.most_output_bytes,
            first.request.size_bytes,
        )
        if len(jobs) > 1 or len(members) > 1:
            members = [inputs for job in jobs for inputs in job.members]
            size_bytes = sum([job.request.size_bytes for job in jobs])
            # Scale the output limit: beyond this, the largest member must be over its own.
            size = sum([job.request.size for job in jobs])
            most_bytes = most_bytes * size // max([j.request.size // len(j.members) for j in jobs])
        on_ran = partial(self._finish_batch, target, jobs, members, now_ns)
        self._start(target, members, size_bytes, most_bytes, first.is_watched, on_ran, now_ns)

    def _start_piece(self, target: RunTarget, job: _Job, rows: int, now_ns: int) -> None:
        pieces = job.pieces = job.pieces or _Pieces(now_ns)
        taken = slice(pieces.started_rows, pieces.started_rows + rows)
        pieces.started_rows += rows
        if pieces.started_rows == job.request.rows:
            del self._waiting[job.request.id]
        inputs = {name: tensor[taken] for name, tensor in job.members[0].items()}
        on_ran = partial(self._finish_piece, target, job, rows, now_ns)
        most_bytes = target.most_output_bytes
        self._start(target, [inputs], size_of(inputs), most_bytes, job.is_watched, on_ran, now_ns)

    def _start(
        self,
        target: RunTarget,
        members: Sequence[Tensors],
        size_bytes: int,
        most_bytes: int,
        is_watched: bool,
        on_ran: OnRan,
        now_ns: int,
    ) -> None:
        worker, runner, packing = target.worker, target.runner, target.packing
        if is_host(worker.device):
            self.runs_on_host[worker.mode] += 1
        self.running += 1
        self.batches += 1
        self.last_run_ns = now_ns
        self.run_started.emit()
        if target.has_strings:
            size_bytes *= STRING_BYTES // 8
        work = Work(
            runner,
            members,
            size_bytes,
            packing,
            target.sizes,
            most_bytes,
            is_watched,
            on_ran,
            target.chain,
        )
        try:
            self._processes[worker.id].run(work)
        except Exception as error:  # the scheduler must hear of the batch's end, or the lane stops
            self._loop.call_soon(on_ran, as_run_error(error), 0, None)

    def _finish(
        self, target: RunTarget, requests: Sequence[Request], size: int, started_ns: int, ran: _Ran
    ) -> None:
        """Tell the scheduler that a run has ended, and start the next."""
        ended_ns, paused_ns, run_ns, delay_ns = ran
        self.running -= 1
        self.last_run_ns = ended_ns
        if is_host(target.worker.device):
            self.runs_on_host[target.worker.mode] -= 1
        self._scheduler.finish(target.worker, run_ns or None, ended_ns)
        if delay_ns is not None and target.costs.doubt > 1:
            if paused_ns or was_disturbed(run_ns, delay_ns):
                target.costs.disturbed_ns = ended_ns
            else:
                target.costs.confirm(size, run_ns)
        if not self._scheduler.is_idle:
            self._poll(ended_ns)
        self.run_ended.emit(EndedRun(target, requests, started_ns, ended_ns, paused_ns, not run_ns))

    def _finish_step(
        self,
        step: StartStep,
        on_step: OnStep,
        started_ns: int,
        result: Tensors | DuolaneError,
        run_ns: int,
        delay_ns: int | None,
    ) -> None:
        batch, now_ns = self._scheduler.started(step.route.worker), monotonic_ns()
        assert batch
        self._scheduler.advance(step, on_step(result), now_ns)
        ran = now_ns, batch.paused_ns, run_ns, delay_ns
        requests = [batch.tickets[0].request]
        self._finish(cast(RunTarget, step.route), requests, batch.size, started_ns, ran)

    def _finish_batch(
        self,
        target: RunTarget,
        jobs: Sequence[_Job],
        members: Sequence[Tensors],
        started_ns: int,
        result: Tensors | DuolaneError,
        run_ns: int,
        delay_ns: int | None,
    ) -> None:
        batch = self._scheduler.started(target.worker)
        assert batch
        rows, size, ran = (
            batch.rows,
            batch.size,
            (monotonic_ns(), batch.paused_ns, run_ns, delay_ns),
        )
        requests = [job.request for job in jobs]
        try:
            if isinstance(result, DuolaneError):
                raise result
            answers = split(result, members, target.packing)
        except DuolaneError as error:
            self._finish(target, requests, size, started_ns, ran)
            if len(jobs) == 1 or isinstance(error, Interrupted):
                for job in jobs:
                    job.fail(error)
            else:
                self._retry_alone(jobs, monotonic_ns())
            return
        # If other work waits, start it before answering. Otherwise answer first.
        if is_awaited := bool(self._waiting or self.running > 1):
            self._finish(target, requests, size, started_ns, ran)
        try:
            for job in jobs:
                outputs, answers = answers[: len(job.members)], answers[len(job.members) :]
                if on_end := job.end():
                    request, admitted = job.request, job.admitted
                    on_end(
                        Completion(
                            outputs,
                            request,
                            target,
                            admitted,
                            rows,
                            started_ns,
                            *ran,
                            target.max_tokens and size,
                        )
                    )
        finally:
            if not is_awaited:
                self._finish(target, requests, size, started_ns, ran)

    def _finish_piece(
        self,
        target: RunTarget,
        job: _Job,
        rows: int,
        started_ns: int,
        result: Tensors | DuolaneError,
        run_ns: int,
        delay_ns: int | None,
    ) -> None:
        pieces = job.pieces
        assert pieces
        try:
            if isinstance(result, DuolaneError):
                raise result
            if not target.packing:
                check_rows(result, rows)
            pieces.outputs.append(result)
            pieces.output_bytes += size_of(result)
            check_output_size(pieces.output_bytes, target.most_output_bytes)
        except DuolaneError as error:
            self._give_up(job)
            job.fail(error)
        batch = self._scheduler.started(target.worker)
        assert batch
        now_ns, paused_ns = monotonic_ns(), batch.paused_ns
        times = now_ns, paused_ns, run_ns, delay_ns
        self._finish(target, [job.request], batch.size, started_ns, times)
        pieces.ended_rows += rows
        pieces.ran_ns += now_ns - started_ns - paused_ns
        if pieces.ended_rows < job.request.rows or not job.on_end:
            return

        def answer(joining: asyncio.Future[Tensors]) -> None:
            if error := joining.exception():
                job.fail(as_run_error(error))
            elif on_end := job.end():
                # The time that other work ran between its pieces counts as a pause.
                waited_ns = now_ns - pieces.started_ns - pieces.ran_ns
                times_ns = pieces.started_ns, now_ns, waited_ns, pieces.ran_ns
                outputs, request = split(joining.result(), job.members, target.packing), job.request
                ran = request.rows, *times_ns, None, request.tokens
                on_end(Completion(outputs, request, target, job.admitted, *ran))

        self._loop.run_in_executor(None, join_pieces, pieces.outputs).add_done_callback(answer)

    def _retry_alone(self, jobs: Sequence[_Job], now_ns: int) -> None:
        """Rerun each request of a failed batch alone, so that only the bad one fails."""
        for job in jobs:
            if not job.on_end:
                continue
            routes = [r for r in job.request.routes if self.process(r).can_run(r.runner)]
            if job.admitted.route not in routes:
                job.fail(Withdrawn("The model is being loaded again."))
                continue
            request = structs.replace(job.request, routes=routes, alone=True, run_late=True)
            verdict = self._scheduler.submit(request, now_ns)
            if isinstance(verdict, Admitted):
                job.admitted = verdict
                self._waiting[request.id] = job
            else:
                job.fail(refusal(verdict, request, job.arrived_ns))
        self._poll(now_ns)


def _settle(future: asyncio.Future[Completion], result: Completion | DuolaneError) -> None:
    if future.done():
        return
    if isinstance(result, DuolaneError):
        future.set_exception(result)
    else:
        future.set_result(result)
