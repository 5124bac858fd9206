"""Admits the requests that were read in one turn of the event loop, without a task for each.

Where a run costs less than scheduling it would, requests that are alike become one request to the
scheduler. They are then admitted, run, answered and recorded once for all.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import structs

from duolane.models.errors import DeadlineExceeded, DeadlineTooTight, DuolaneError, Overloaded
from duolane.models.spec import Tensors
from duolane.server.deployments.routes import Routes
from duolane.server.execution.dispatcher import Completion, Dispatcher
from duolane.server.execution.workers.faults import Unavailable
from duolane.server.inference.call import Call
from duolane.server.inference.responder import Responder
from duolane.server.inference.submitter import Submitter, request_for
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.policy import TIGHT_RUNS

QUICK_RUN_NS = 1_000_000  # for a full batch. A slower model's requests are admitted one by one
SHORT_BACKLOG_NS = 20_000_000  # behind more, each may be better off in the other lane
_SHAPE = attrgetter("shape")
_REFUSALS = Overloaded | DeadlineTooTight


class Grouper:
    def __init__(self, dispatcher: Dispatcher, submitter: Submitter, responder: Responder) -> None:
        self._dispatcher = dispatcher
        self._submitter = submitter
        self._responder = responder
        self._loop = asyncio.get_running_loop()
        # The last run was quick and had one row, so the next call need not wait for a batch.
        self._is_quiet = False
        self._alike: dict[tuple[Any, ...], list[tuple[Call, Tensors]]] = defaultdict(list)

    def add(self, call: Call, inputs: Tensors) -> None:
        if not self._alike:
            if self._is_quiet and not self._dispatcher.running:
                self._admit([(call, inputs)], at_once=True)
                return
            self._loop.call_soon(self._admit_all)
        key = call.deployment, call.sla, *inputs, *map(_SHAPE, inputs.values())
        self._alike[key].append((call, inputs))

    def _admit_all(self) -> None:
        groups, self._alike = self._alike, defaultdict(list)
        for alike in groups.values():
            members = [member for member in alike if member[0].on_end]
            while members:
                members = members[self._admit(members) :]
        self._dispatcher.start_due_runs()

    def _admit(
        self, members: Sequence[tuple[Call, Tensors]], is_retry: bool = False, at_once: bool = False
    ) -> int:
        """Submit as many of the first members as can be one request, and return how many."""
        first, inputs = members[0]
        record, deployment = first.record, first.deployment
        try:
            decode_ns = deployment.handling.usual_parse_ns(record.ready_ns - record.received_ns)
            request, routes = request_for(first, deployment, inputs, decode_ns)
        except Exception as error:
            self._responder.fail(first, error)
            return 1
        count = min(len(members), self._most_members(request, routes)) if len(members) > 1 else 1
        group = _Group(members[:count], request, routes)
        if is_retry:
            request = structs.replace(request, alone=True, run_late=True)
        deployment.model.note_use()
        on_end = partial(self._end, group)
        try:
            group.leave_queue = self._dispatcher.submit(
                group.as_one(request), group.inputs, record.arrived_ns, on_end, False, at_once
            )
        except DuolaneError as error:
            self._end(group, error.with_traceback(None))
        return count

    def _most_members(self, request: Request, routes: Routes) -> int:
        if request.priority or request.mode == "latency":
            return 1
        most = sys.maxsize
        for target in routes.targets:
            if target.worker.mode == "throughput":
                full_ns = target.costs.usual_ns(target.max_rows)
                if (
                    target.padding  # whether a request may be padded depends on its values
                    or full_ns > QUICK_RUN_NS
                    or 0 < request.allowed_ns < TIGHT_RUNS * full_ns
                    or self._dispatcher.backlog_ns(target) > SHORT_BACKLOG_NS
                ):
                    return 1
                most = min(most, target.max_rows // request.rows)
        return max(most, 1)

    def _end(self, group: "_Group", end: Completion | DuolaneError) -> None:
        calls, responder = group.calls, self._responder
        group.release()
        self._submitter.learn(calls[0].deployment.model, group.each, group.routes, end)
        if isinstance(end, Completion):
            responder.answer(calls, end.outputs, end)
            self._is_quiet = end.batch_rows == 1 and end.run_ns < QUICK_RUN_NS
            return
        for call, inputs in zip(calls, group.inputs, strict=True):
            if not call.on_end:
                continue
            if isinstance(end, Unavailable):
                responder.continue_in_task(call, self._recover(call, inputs, end))
            elif len(calls) == 1 or isinstance(end, DeadlineExceeded):
                responder.fail(call, end)
            else:  # there may be room for some, or one of them may have failed the run
                self._admit([(call, inputs)], is_retry=not isinstance(end, _REFUSALS))
        self._loop.call_soon(self._dispatcher.start_due_runs)

    async def _recover(self, call: Call, inputs: Tensors, trouble: Unavailable) -> None:
        done = await self._submitter.run(call, call.deployment, inputs, 0, trouble=trouble)
        self._responder.answer([call], done.outputs, done)


class _Group:
    """Calls that share one place in the queue. It is freed when the last of them is cancelled."""

    leave_queue: Callable[[], None] | None = None

    def __init__(
        self, members: Sequence[tuple[Call, Tensors]], each: Request, routes: Routes
    ) -> None:
        self.calls: Sequence[Call]
        self.inputs: Sequence[Tensors]
        self.calls, self.inputs = zip(*members, strict=True)
        self.each = each  # the first call's request, which the others are like
        self.routes = routes
        self._lease = routes.plan.leases.take() if routes.plan else None
        for call in self.calls:
            call.work, call.record.rows = self, each.rows

    def as_one(self, request: Request) -> Request:
        if (count := len(self.calls)) == 1:
            return request
        if deadline_ns := request.deadline_ns:  # that of the one which began to arrive first
            arrivals_ns = [call.record.arrived_ns for call in self.calls]
            deadline_ns -= arrivals_ns[0] - min(arrivals_ns)
        return structs.replace(
            request,
            routes=[route for route in request.routes if route.worker.mode == "throughput"],
            rows=count * request.rows,
            size_bytes=count * request.size_bytes,
            deadline_ns=deadline_ns,
            callers=[call.hold.caller for call in self.calls],
        )

    def cancel(self) -> None:
        if self.leave_queue and not any(call.on_end for call in self.calls):
            self.leave_queue()
            self.release()

    def release(self) -> None:
        self.leave_queue = None
        if self._lease:
            self._lease.release()
