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
    WorkerFailed,
)
from duolane.models.spec import Tensors
from duolane.server.engine.batching import Padding, merge, split
from duolane.server.engine.refusals import expiry, queue_timeout, refusal
from duolane.server.engine.workers.faults import Interrupted, Unavailable, Withdrawn
from duolane.server.engine.workers.stations import Stations
from duolane.server.engine.workers.worker import WorkerProcess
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


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Target(Route):
    """A route, with what the scheduler need not know about it."""

    device: Device
    precision: str = "fp32"
    most_output_bytes: int = 0  # of one request; 0 is any
    sizes: tuple[int, ...] = ()  # see `run_in_sizes`
    padding: Padding | None = None
    fallback: str | None = None  # why this is not the lane's own backend


class Completion(Struct, frozen=True):
    outputs: Tensors
    target: Target
    admitted: Admitted
    batch_rows: int
    started_ns: int
    ended_ns: int
    paused_ns: int
    run_ns: int  # by the worker's clock, without the trip there and back


class Batch(Struct, frozen=True):
    """A run that has ended, for those who watch. Warm-ups and timings are among them."""

    target: Target
    requests: Sequence[Request]
    started_ns: int
    ended_ns: int
    paused_ns: int  # while the latency lane ran on the same hardware
    failed: bool


class _Job(Struct):
    request: Request
    inputs: Tensors
    arrived_ns: int
    admitted: Admitted
    future: asyncio.Future[Completion]


class Dispatcher:
    def __init__(self, stations: Stations, limits: QueueLimits) -> None:
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(stations.workers, limits)
        self._processes = {station.worker.id: station.process for station in stations.all}
        self._waiting: dict[int, _Job] = {}
        self._timer: asyncio.Handle | None = None
        self._timer_ns = NEVER
        self._is_poll_due = False
        self.running = 0
        self.batches = 0
        # For work that shares the host's cores and must stay out of the way.
        self.runs_on_host: dict[Mode, int] = {"latency": 0, "throughput": 0}
        self.last_run_ns = 0
        self.on_start: Callable[[], None] | None = None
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

    async def run(self, request: Request, inputs: Tensors, arrived_ns: int) -> Completion:
        """Cancelling this frees the request's place, unless its run has started.

        Raises Unavailable unless all the request's routes are open until its run has ended.
        """
        for route in request.routes:
            if not self._processes[route.worker.id].can_run(route.runner):
                raise Unavailable("The model is being loaded again.")
        now_ns = monotonic_ns()
        verdict = self._scheduler.submit(request, now_ns)
        if not isinstance(verdict, Admitted):
            raise refusal(verdict, request, arrived_ns)
        job = _Job(request, inputs, arrived_ns, verdict, self._loop.create_future())
        self._waiting[request.id] = job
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
            if self._scheduler.cancel(request.id):
                del self._waiting[request.id]
                self._poll(monotonic_ns())
            raise
        finally:
            if timer:
                timer.cancel()

    def queued_runners(self) -> set[int]:
        return {job.admitted.route.runner for job in self._waiting.values()}

    def withdraw(self, is_closed: Callable[[Route], bool], why: str) -> None:
        """Give the requests that wait for these routes back to their senders."""
        for id in [id for id, job in self._waiting.items() if is_closed(job.admitted.route)]:
            if self._scheduler.cancel(id):  # or it is evicted, and the next poll will say so
                _fail(self._waiting.pop(id), Withdrawn(why))
        self._loop.call_soon(self._poll_after_turn)

    def current_run(self, worker: Worker) -> Run | None:
        return self._scheduler.started(worker)

    def sideline(self, worker: Worker) -> None:
        """Plan as if the worker's run were over. It must be given no other until it is."""
        self.withdraw(lambda route: route.worker == worker, "A worker process is stuck.")
        self._scheduler.sideline(worker, monotonic_ns())

    def forget(self, model: int) -> None:
        self._scheduler.forget(model)

    def _poll(self, now_ns: int) -> None:
        for action in self._scheduler.poll(now_ns):
            match action:
                case Start(Target() as target, requests):
                    self._start(target, [self._waiting.pop(id) for id in requests], now_ns)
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
        """Only what waits behind other work is refused, however short its limit."""
        self._poll(monotonic_ns())
        if self._scheduler.cancel(job.request.id):
            _fail(self._waiting.pop(job.request.id), queue_timeout(job.request))
            self._poll(monotonic_ns())

    def _poll_after_turn(self) -> None:
        self._is_poll_due = False
        self._poll(monotonic_ns())

    def _wake(self) -> None:
        self._timer, self._timer_ns = None, NEVER
        self._poll(monotonic_ns())

    def _start(self, target: Target, jobs: Sequence[_Job], now_ns: int) -> None:
        worker = target.worker
        if worker.device == HOST:
            self.runs_on_host[worker.mode] += 1
        self.running += 1
        self.batches += 1
        self.last_run_ns = now_ns
        if self.on_start:
            self.on_start()
        on_ran = partial(self._finish, target, jobs, now_ns)
        try:
            inputs = merge([job.inputs for job in jobs], target.padding)
            most_bytes = target.most_output_bytes
            if len(jobs) > 1:  # past this, the largest member is past its limit
                rows = [job.request.rows for job in jobs]
                most_bytes = most_bytes * sum(rows) // max(rows)
            self._processes[worker.id].run(target.runner, inputs, target.sizes, most_bytes, on_ran)
        except Exception as error:  # the scheduler must hear of the batch's end, or the lane stops
            if not isinstance(error, DuolaneError):
                error = WorkerFailed(f"The run could not be started: {type(error).__name__}.")
            self._loop.call_soon(on_ran, error, 0)

    def _finish(
        self,
        target: Target,
        jobs: Sequence[_Job],
        started_ns: int,
        result: Tensors | DuolaneError,
        run_ns: int,
    ) -> None:
        self.running -= 1
        self.last_run_ns = now_ns = monotonic_ns()
        if target.worker.device == HOST:
            self.runs_on_host[target.worker.mode] -= 1
        paused_ns = self._scheduler.finish(target.worker, run_ns or None, now_ns)
        self._poll(now_ns)  # first, so that the device works while the answers are written
        if self.watchers:
            requests, failed = [job.request for job in jobs], isinstance(result, DuolaneError)
            batch = Batch(target, requests, started_ns, now_ns, paused_ns, failed)
            for watch in self.watchers:
                watch(batch)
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
        rows = sum([job.request.rows for job in jobs])
        for job, outputs in zip(jobs, answers, strict=True):
            if not job.future.done():
                job.future.set_result(
                    Completion(
                        outputs, target, job.admitted, rows, started_ns, now_ns, paused_ns, run_ns
                    )
                )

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
