"""Gives the scheduler a clock, and carries its actions out on the workers."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns

from msgspec import Struct, structs

from duolane.backends.base import HOST, Device
from duolane.models.errors import (
    DuolaneError,
)
from duolane.models.spec import Tensors
from duolane.server.execution.batching import (
    Padding,
    check_output_size,
    check_rows,
    join_pieces,
    size_of,
    split,
)
from duolane.server.execution.pool import Stations
from duolane.server.execution.refusals import expiry, failed_trial, queue_timeout, refusal
from duolane.server.execution.workers.faults import Interrupted, Unavailable, Withdrawn
from duolane.server.execution.workers.process import OnRan, Work, WorkerProcess, as_run_error
from duolane.server.scheduling.messages import (
    Admitted,
    Evict,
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
from duolane.server.scheduling.timeline import NEVER
from duolane.server.scheduling.timeline import Batch as Run

request_ids = itertools.count()

# A run was disturbed if its threads waited for a processor for more than this part of it, beyond
# what it takes to wake them.
DISTURBING_SHARE = 0.1
WAKING_NS = 200_000

# Copying a string costs about as much as copying this many bytes of numbers.
STRING_BYTES = 1024


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Target(Route):
    """A route, with what the scheduler need not know about it."""

    device: Device
    precision: str = "fp32"
    most_output_bytes: int = 0  # of one request; 0 is any
    sizes: tuple[int, ...] = ()  # see `run_in_sizes`
    padding: Padding | None = None
    fallback: str | None = None  # why this is not the lane's own backend
    has_strings: bool = False  # among its inputs


class Completion(Struct, frozen=True):
    outputs: Tensors
    target: Target
    admitted: Admitted
    batch_rows: int
    started_ns: int
    ended_ns: int
    paused_ns: int
    run_ns: int  # by the worker's clock, without the trip there and back
    delay_ns: int | None = None  # see `Ran`. Known only of a run that was watched


class Batch(Struct, frozen=True):
    """A run that has ended, for those who watch. Warm-ups and timings are among them."""

    target: Target
    requests: Sequence[Request]
    started_ns: int
    ended_ns: int
    paused_ns: int  # while the latency lane ran on the same hardware
    failed: bool


class _Pieces(Struct):
    """What has become of a request that runs in pieces."""

    started_ns: int
    started_rows: int = 0
    ended_rows: int = 0
    outputs: list[Tensors] = []
    output_bytes: int = 0
    ran_ns: int = 0


class _Job(Struct):
    request: Request
    inputs: Tensors
    arrived_ns: int
    admitted: Admitted
    future: asyncio.Future[Completion]
    is_watched: bool
    pieces: _Pieces | None = None


def senders_of(run: Run) -> set[tuple[int, str]]:
    """The model and the caller of each of its requests."""
    return {(ticket.request.model, ticket.request.caller) for ticket in run.tickets}


def was_disturbed(run_ns: int, delay_ns: int) -> bool:
    return delay_ns > DISTURBING_SHARE * run_ns + WAKING_NS


class Dispatcher:
    def __init__(self, stations: Stations, limits: QueueLimits) -> None:
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(stations.workers, limits)
        self._processes = {
            station.worker.id: station.process for station in stations.with_quarantine
        }
        self._workers = stations.workers
        self._waiting: dict[int, _Job] = {}
        self._timer: asyncio.Handle | None = None
        self._timer_ns = NEVER
        self._is_poll_due = False
        self.running = 0
        self.batches = 0
        # For work that shares the host's cores and must stay out of the way.
        self.runs_on_host: dict[Mode, int] = {"latency": 0, "throughput": 0}
        self.last_run_ns = 0
        self.bystanders: set[Callable[[], None]] = set()  # told when a run starts
        self.watchers: list[Callable[[Batch], None]] = []

    @property
    def waiting(self) -> int:
        return self._scheduler.waiting

    def screen(self, request: Request, arrived_ns: int) -> None:
        """Raise the refusal that `run` would, before any time is spent on making the inputs."""
        if refused := self._scheduler.screen(request, monotonic_ns()):
            raise refusal(refused, request, arrived_ns)

    def can_afford(self, request: Request, form: int) -> bool:
        return self._scheduler.can_afford(request, form, monotonic_ns())

    def process(self, route: Route) -> WorkerProcess:
        return self._processes[route.worker.id]

    async def run(
        self, request: Request, inputs: Tensors, arrived_ns: int, is_watched: bool = False
    ) -> Completion:
        """Cancelling this frees the request's place, unless all of it has started.

        Raises Unavailable unless all the request's routes are open until its run has ended.
        """
        for route in request.routes:
            if not self._processes[route.worker.id].can_run(route.runner):
                raise Unavailable("The model is being loaded again.")
        now_ns = monotonic_ns()
        verdict = self._scheduler.submit(request, now_ns)
        if not isinstance(verdict, Admitted):
            raise refusal(verdict, request, arrived_ns)
        job = _Job(request, inputs, arrived_ns, verdict, self._loop.create_future(), is_watched)
        self._waiting[request.id] = job
        if verdict.is_trial:
            self._begin_trial(job, now_ns)
        if verdict.route.max_rows == 1:
            self._poll(now_ns)
        elif not self._is_poll_due:
            # Requests that were read together are in this turn of the loop, and can share a batch.
            self._is_poll_due = True
            self._loop.call_soon(self._poll_after_turn)
        limit_s = request.queue_timeout_ns / 1e9
        timer = self._loop.call_later(limit_s, self._time_out, job) if limit_s else None
        try:
            return await job.future
        except asyncio.CancelledError:
            if self._give_up(job):
                self._poll(monotonic_ns())
            raise
        finally:
            if timer:
                timer.cancel()

    def queued_runners(self) -> set[int]:
        return {job.admitted.route.runner for job in self._waiting.values()}

    def withdraw(self, is_closed: Callable[[Route], bool], why: str) -> None:
        """Give the requests that wait for these routes back to their senders."""
        self._withdraw(lambda job: is_closed(job.admitted.route), why)

    def withdraw_like(self, run: Run, why: str) -> None:
        """The same for those, in any lane, that the run's callers have sent to its model."""
        senders = senders_of(run)
        self._withdraw(lambda job: (job.request.model, job.request.caller) in senders, why)

    def _withdraw(self, is_chosen: Callable[[_Job], bool], why: str) -> None:
        for id in [id for id, job in self._waiting.items() if is_chosen(job)]:
            job = self._waiting[id]
            is_running = job.pieces and job.pieces.started_rows > job.pieces.ended_rows
            if is_running and self.process(job.admitted.route).unstuck.is_set():
                continue  # it learns from its piece what has become of the worker
            if self._scheduler.cancel(id):  # or it is evicted, and the next poll will say so
                _fail(self._waiting.pop(id), Withdrawn(why))
        self._loop.call_soon(self._poll_after_turn)

    def current_run(self, worker: Worker) -> Run | None:
        return self._scheduler.started(worker)

    def sideline(self, worker: Worker) -> None:
        """Plan as if the worker's run were over. It must be given no other until it is."""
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
                case Start(Target() as target, requests, 0):
                    self._start_batch(target, [self._waiting.pop(id) for id in requests], now_ns)
                case Start(Target() as target, [id], rows):
                    self._start_piece(target, self._waiting[id], rows, now_ns)
                case Pause(worker) | Resume(worker):
                    self._processes[worker.id].set_paused(isinstance(action, Pause))
                case Expire(id):
                    job = self._waiting.pop(id)
                    _fail(job, expiry(job.request, job.admitted, job.arrived_ns, now_ns))
                case Evict(id, refused):
                    job = self._waiting.pop(id)
                    _fail(job, refusal(refused, job.request, job.arrived_ns))
        if self._scheduler.wake_ns < self._timer_ns:
            if self._timer:
                self._timer.cancel()
            self._timer_ns = self._scheduler.wake_ns
            self._timer = self._loop.call_later((self._timer_ns - now_ns) / 1e9, self._wake)

    def _time_out(self, job: _Job) -> None:
        """Only what waits behind other requests is refused, however short its limit."""
        self._poll(monotonic_ns())
        if job.pieces or job.request.id not in self._waiting:
            return
        runs = filter(None, map(self.current_run, self._workers))
        if all(ticket.request.is_probe for run in runs for ticket in run.tickets):
            self._loop.call_later(0.001, self._time_out, job)
        elif self._give_up(job):
            _fail(job, queue_timeout(job.request))
            self._poll(monotonic_ns())

    def _poll_after_turn(self) -> None:
        self._is_poll_due = False
        self._poll(monotonic_ns())

    def _wake(self) -> None:
        self._timer, self._timer_ns = None, NEVER
        self._poll(monotonic_ns())

    def _give_up(self, job: _Job) -> bool:
        """Free its place. False if it had none left."""
        if had_place := self._scheduler.cancel(job.request.id):
            del self._waiting[job.request.id]
        return had_place

    def _begin_trial(self, job: _Job, now_ns: int) -> None:
        """Its caller is answered by the deadline either way. The run goes on, to be measured."""

        def end() -> None:
            if not job.future.done():
                self._give_up(job)
                _fail(job, failed_trial(job.request, job.admitted, job.arrived_ns))
                self._poll(monotonic_ns())

        assert job.request.deadline_ns is not None
        job.is_watched = True
        timer = self._loop.call_later((job.request.deadline_ns - now_ns) / 1e9, end)
        job.future.add_done_callback(lambda _: timer.cancel())
        self._poll(now_ns)

    def _start_batch(self, target: Target, jobs: Sequence[_Job], now_ns: int) -> None:
        most_bytes, size_bytes = target.most_output_bytes, jobs[0].request.size_bytes
        if len(jobs) > 1:  # past this, the largest member is past its limit
            rows = [job.request.rows for job in jobs]
            most_bytes = most_bytes * sum(rows) // max(rows)
            size_bytes = sum([job.request.size_bytes for job in jobs])
        on_ran = partial(self._finish_batch, target, jobs, now_ns)
        members, is_watched = [job.inputs for job in jobs], jobs[0].is_watched
        self._start(target, members, size_bytes, most_bytes, is_watched, on_ran, now_ns)

    def _start_piece(self, target: Target, job: _Job, rows: int, now_ns: int) -> None:
        pieces = job.pieces = job.pieces or _Pieces(now_ns)
        taken = slice(pieces.started_rows, pieces.started_rows + rows)
        pieces.started_rows += rows
        if pieces.started_rows == job.request.rows:
            del self._waiting[job.request.id]
        inputs = {name: tensor[taken] for name, tensor in job.inputs.items()}
        on_ran = partial(self._finish_piece, target, job, rows, now_ns)
        most_bytes = target.most_output_bytes
        self._start(target, [inputs], size_of(inputs), most_bytes, job.is_watched, on_ran, now_ns)

    def _start(
        self,
        target: Target,
        members: Sequence[Tensors],
        size_bytes: int,
        most_bytes: int,
        is_watched: bool,
        on_ran: OnRan,
        now_ns: int,
    ) -> None:
        worker, runner, padding = target.worker, target.runner, target.padding
        if worker.device == HOST:
            self.runs_on_host[worker.mode] += 1
        self.running += 1
        self.batches += 1
        self.last_run_ns = now_ns
        for tell in self.bystanders:
            tell()
        if target.has_strings:
            size_bytes *= STRING_BYTES // 8
        work = Work(
            runner, members, size_bytes, padding, target.sizes, most_bytes, is_watched, on_ran
        )
        try:
            self._processes[worker.id].run(work)
        except Exception as error:  # the scheduler must hear of the batch's end, or the lane stops
            self._loop.call_soon(on_ran, as_run_error(error), 0, None)

    def _finish(
        self,
        target: Target,
        jobs: Sequence[_Job],
        rows: int,
        started_ns: int,
        run_ns: int,
        delay_ns: int | None,
    ) -> tuple[int, int]:
        """End a run, which failed if it took no time. Gives the time, and how long it paused."""
        self.running -= 1
        self.last_run_ns = now_ns = monotonic_ns()
        if target.worker.device == HOST:
            self.runs_on_host[target.worker.mode] -= 1
        paused_ns = self._scheduler.finish(target.worker, run_ns or None, now_ns)
        if delay_ns is not None and target.costs.doubt > 1:
            if paused_ns or was_disturbed(run_ns, delay_ns):
                target.costs.disturbed_ns = now_ns
            else:
                target.costs.confirm(rows, run_ns)
        self._poll(now_ns)  # first, so that the device works while the answers are written
        if self.watchers:
            requests = [job.request for job in jobs]
            batch = Batch(target, requests, started_ns, now_ns, paused_ns, not run_ns)
            for watch in self.watchers:
                watch(batch)
        return now_ns, paused_ns

    def _finish_batch(
        self,
        target: Target,
        jobs: Sequence[_Job],
        started_ns: int,
        result: Tensors | DuolaneError,
        run_ns: int,
        delay_ns: int | None,
    ) -> None:
        rows = sum([job.request.rows for job in jobs])
        now_ns, paused_ns = self._finish(target, jobs, rows, started_ns, run_ns, delay_ns)
        try:
            if isinstance(result, DuolaneError):
                raise result
            answers = split(result, [job.inputs for job in jobs], target.padding)
        except DuolaneError as error:
            if len(jobs) == 1 or isinstance(error, Interrupted):
                for job in jobs:
                    _fail(job, error)
            else:
                self._retry_alone(jobs, now_ns)
            return
        times_ns = started_ns, now_ns, paused_ns, run_ns, delay_ns
        for job, outputs in zip(jobs, answers, strict=True):
            if not job.future.done():
                job.future.set_result(Completion(outputs, target, job.admitted, rows, *times_ns))

    def _finish_piece(
        self,
        target: Target,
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
            check_rows(result, rows)
            pieces.outputs.append(result)
            pieces.output_bytes += size_of(result)
            check_output_size(pieces.output_bytes, target.most_output_bytes)
        except DuolaneError as error:
            self._give_up(job)
            _fail(job, error)
        now_ns, paused_ns = self._finish(target, [job], rows, started_ns, run_ns, delay_ns)
        pieces.ended_rows += rows
        pieces.ran_ns += now_ns - started_ns - paused_ns
        if pieces.ended_rows < job.request.rows or job.future.done():
            return

        def answer(joining: asyncio.Future[Tensors]) -> None:
            if error := joining.exception():
                _fail(job, as_run_error(error))
            elif not job.future.done():
                # The time that other work ran between its pieces counts as a pause.
                waited_ns = now_ns - pieces.started_ns - pieces.ran_ns
                times_ns = pieces.started_ns, now_ns, waited_ns, pieces.ran_ns
                job.future.set_result(
                    Completion(joining.result(), target, job.admitted, job.request.rows, *times_ns)
                )

        self._loop.run_in_executor(None, join_pieces, pieces.outputs).add_done_callback(answer)

    def _retry_alone(self, jobs: Sequence[_Job], now_ns: int) -> None:
        """One member may have failed the batch, and must fail alone."""
        for job in jobs:
            if job.future.done():
                continue
            routes = [r for r in job.request.routes if self.process(r).can_run(r.runner)]
            if job.admitted.route not in routes:
                _fail(job, Withdrawn("The model is being loaded again."))
                continue
            request = structs.replace(job.request, routes=routes, alone=True, run_late=True)
            verdict = self._scheduler.submit(request, now_ns)
            if isinstance(verdict, Admitted):
                job.admitted = verdict
                self._waiting[request.id] = job
            else:
                _fail(job, refusal(verdict, request, job.arrived_ns))
        self._poll(now_ns)


def _fail(job: _Job, error: DuolaneError) -> None:
    if not job.future.done():
        job.future.set_exception(error)
