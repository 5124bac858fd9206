"""Runs a request even if its model was evicted, its GPU is full, or a worker is stuck or dead."""

import asyncio
from asyncio import FIRST_COMPLETED
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic_ns

from msgspec import structs

from duolane.models.errors import DeadlineExceeded, DeadlineTooTight, Overloaded, WorkerFailed
from duolane.models.spec import Tensors
from duolane.server.deployments.faults.quarantine import Quarantine, seconds_left
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.residency import Residency
from duolane.server.execution.dispatcher import Completion, Dispatcher, request_ids, senders_of
from duolane.server.execution.refusals import as_ms
from duolane.server.execution.workers.faults import (
    Crowded,
    Death,
    Interrupted,
    Unavailable,
    Withdrawn,
)
from duolane.server.scheduling.messages import Request, Route
from duolane.server.scheduling.occupancy import Occupancy, QueueLimits
from duolane.server.scheduling.policy import allowed_routes

# A run that is merely slow ends within this, sooner than the quarantine worker could start.
SLOW_RUN_S = 0.5


class Recovery:
    def __init__(
        self,
        dispatcher: Dispatcher,
        residency: Residency,
        quarantine: Quarantine,
        limits: QueueLimits,
    ) -> None:
        self._dispatcher = dispatcher
        self._residency = residency
        self._quarantine = quarantine
        self._waiting = Occupancy(limits)
        self.retries = 0

    def is_within_reach(self, model: LoadedModel, request: Request) -> bool:
        """Whether the model can run by the deadline. If not, start reloading it."""
        routes = allowed_routes(request)
        if any(map(self._is_open, routes)) or self._can_wait(model, request, routes):
            return True
        self._residency.wake(model)
        return False

    async def run(
        self,
        model: LoadedModel,
        request: Request,
        inputs: Tensors,
        arrived_ns: int,
        trouble: Unavailable | None,
    ) -> Completion:
        """`Dispatcher.run` with retries. `trouble` is the error of an earlier attempt."""
        if not trouble and model.suspects.until_ns <= arrived_ns:
            try:
                return await self._dispatcher.run(request, inputs, arrived_ns)
            except Unavailable as error:
                trouble = error.with_traceback(None)  # a cycle, which would keep the tensors
        troubles, evictions = [trouble] if trouble else [], 0
        while True:
            deaths = [each.death for each in troubles if isinstance(each, Interrupted)]
            if model.why_closed:
                raise WorkerFailed(f"{model.label} cannot run. {model.why_closed}")
            if troubles and isinstance(troubles[-1], Crowded):
                await troubles[-1].make_room(evictions)
                evictions += 1
            try:
                if deaths and deaths[-1].cause != "killed":  # it may have been the cause
                    done = await self._quarantine.retry(
                        model, request, inputs, arrived_ns, deaths[-1]
                    )
                elif len(deaths) > 1:  # killed twice, perhaps for the memory that it takes
                    model.suspects.accuse([request.callers[0]], deaths[-1], monotonic_ns())
                    raise WorkerFailed(f"{troubles[-1]} It was this request's second try.")
                elif await self._is_suspect(model, request):
                    done = await self._quarantine.run(model, request, inputs, arrived_ns)
                else:
                    done = await self._attempt(model, request, inputs, arrived_ns, deaths)
            except Unavailable as further:
                further.__traceback__ = None
                troubles = [*(each for each in troubles if isinstance(each, Withdrawn)), further]
                continue
            except (Overloaded, DeadlineTooTight, DeadlineExceeded):
                if lost := [each for each in troubles if isinstance(each, Withdrawn)]:
                    message = f"{lost[-1]} The request could not be run again in time."
                    raise WorkerFailed(message) from None
                raise
            self.retries += bool(deaths)
            return done

    async def _attempt(
        self,
        model: LoadedModel,
        request: Request,
        inputs: Tensors,
        arrived_ns: int,
        deaths: Sequence[Death],
    ) -> Completion:
        wanted, offered = allowed_routes(request), list(request.routes)
        # Retry on the same runner: if the request caused the death, the other lane is spared.
        same = [route for route in wanted if deaths and route.runner == deaths[0].running]
        if same and self._can_wait(model, request, same):
            wanted = offered = same
        model.call_up({route.runner for route in wanted})
        if not any(map(self._is_open, wanted)):
            self._dispatcher.screen(request, arrived_ns)  # refuse before reloading the model
            await self._wait(model, request, wanted, arrived_ns)
            if model.suspects.includes(request.callers[0], monotonic_ns()):
                raise Unavailable("Its caller has become a suspect.")
        self._residency.wake(model)
        if not any(map(self._is_open, wanted)):
            raise Unavailable("The model has left memory again.")
        routes = list(filter(self._is_open, offered))
        again = structs.replace(request, id=next(request_ids), routes=routes, alone=bool(deaths))
        try:
            return await self._dispatcher.run(again, inputs, arrived_ns)
        except DeadlineTooTight:
            self._dispatcher.screen(request, arrived_ns)  # a 422 only if all routes would give it
            closed = [route for route in wanted if route not in routes] or wanted
            raise self._too_slow(model, request, closed, arrived_ns) from None

    async def _is_suspect(self, model: LoadedModel, request: Request) -> bool:
        """Whether the caller is a suspect, or a worker is stuck on one of its requests.

        A worker stuck on any other request is marked as needed, so the watchdog may replace it.
        """
        held = []
        for route in request.routes:
            process, run = (
                self._dispatcher.process(route),
                self._dispatcher.current_run(route.worker),
            )
            if run and not process.unstuck.is_set():
                if (request.model, request.callers[0]) in senders_of(run):
                    held.append(process)
                else:
                    process.note_needed()
        for process in held:
            left_s, stuck_s = seconds_left(request), process.stuck_ns / 1e9
            with suppress(TimeoutError):
                async with asyncio.timeout(min(SLOW_RUN_S - stuck_s, left_s or SLOW_RUN_S)):
                    await process.unstuck.wait()
        is_held = not all(process.unstuck.is_set() for process in held)
        return is_held or model.suspects.includes(request.callers[0], monotonic_ns())

    async def _wait(
        self, model: LoadedModel, request: Request, routes: Sequence[Route], arrived_ns: int
    ) -> None:
        """Wait until one route's worker has loaded the model, or has failed to."""
        wakes = self._residency.wake(model)  # even for a refusal: its retry will be served
        has_room = self._waiting.has_room(request, tight=False)
        if not (has_room and self._can_wait(model, request, routes)):
            raise self._too_slow(model, request, routes, arrived_ns)
        timeout_s = None
        if request.deadline_ns is not None and not request.run_late:
            run_ns = min(route.costs.fastest_ns(request.size) for route in routes)
            timeout_s = (request.deadline_ns - run_ns - monotonic_ns()) / 1e9
        tasks = [
            wakes[process]
            for route in routes
            if (process := self._dispatcher.process(route)) in wakes
        ]
        if not tasks:
            return  # the model was closed
        self._waiting.add(request)
        try:
            ended, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=FIRST_COMPLETED)
        finally:
            self._waiting.remove(request)
        if not ended:
            raise DeadlineExceeded(
                "The model took longer than expected to come back into memory, and the deadline "
                f"of {as_ms(request.allowed_ns):g} ms can no longer be met. Send the request again."
            )

    def _is_open(self, route: Route) -> bool:
        return self._dispatcher.process(route).can_run(route.runner)

    def _soonest_ns(
        self, model: LoadedModel, request: Request, routes: Sequence[Route]
    ) -> tuple[int, int]:
        """The wait for the model to load, and the run time, on the quickest route."""
        waits_ns = [self._residency.wait_ns(model, self._dispatcher.process(r)) for r in routes]
        runs_ns = [route.costs.usual_ns(request.size) for route in routes]
        return min(zip(waits_ns, runs_ns, strict=True), key=sum)

    def _can_wait(self, model: LoadedModel, request: Request, routes: Sequence[Route]) -> bool:
        if request.deadline_ns is None or request.run_late:
            return True
        needs_ns = sum(self._soonest_ns(model, request, routes))
        return monotonic_ns() + needs_ns <= request.deadline_ns

    def _too_slow(
        self, model: LoadedModel, request: Request, routes: Sequence[Route], arrived_ns: int
    ) -> Overloaded:
        wait_ns, run_ns = self._soonest_ns(model, request, routes)
        return Overloaded(
            f"The model is being loaded again, which should take {as_ms(wait_ns):.0f} ms: it had "
            "left memory (--memory-budget-mib, --idle-version-s), or a worker is stuck or being "
            "replaced. Retry then.",
            predicted_ms=as_ms(monotonic_ns() + wait_ns + run_ns - arrived_ns),
            retry_after_ms=max(1, as_ms(wait_ns)),
        )
