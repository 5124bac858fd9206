"""The servable for one model: tensors, pictures or texts in, and the model's outputs back.

Plain tensors go through the Grouper, without a task. Where a run costs less than scheduling it
would, calls that are alike become one request to the scheduler, and are answered together.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from time import monotonic_ns
from typing import Any

from msgspec import structs

from duolane.models.errors import (
    DeadlineExceeded,
    DeadlineTooTight,
    DuolaneError,
    NotReady,
    Overloaded,
)
from duolane.models.processing.media import Images, Media, size_of
from duolane.models.spec import Tensors
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.routes import Routes
from duolane.server.execution.dispatcher import Completion, Dispatcher
from duolane.server.execution.refusals import QueueTimeout
from duolane.server.execution.workers.faults import Unavailable
from duolane.server.inference.call import Call, Responder
from duolane.server.inference.preprocessing import ItemRuns, Preparation, Preprocessors
from duolane.server.inference.submitter import Submitter, allowed_ns, candidates, request_for
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.policy import PATIENCE_NS, TIGHT_RUNS

# How many unbatchable images or texts of one request are queued at once. More would crowd out
# other callers, but only queued runs have their deadline promised.
RUNS_QUEUED = 4
RUNS_QUEUED_WITH_DEADLINE = 256
WAKE_RETRY_MS = 1000

QUICK_RUN_NS = 1_000_000  # for a full batch. A slower model's requests are admitted one by one
SHORT_BACKLOG_NS = 20_000_000  # behind more, each may be better off in the other lane
_SHAPE = attrgetter("shape")
_REFUSALS = Overloaded | DeadlineTooTight | DeadlineExceeded


class ModelServable:
    def __init__(
        self,
        dispatcher: Dispatcher,
        submitter: Submitter,
        preprocessors: Preprocessors,
        responder: Responder,
    ) -> None:
        self._grouper = Grouper(dispatcher, submitter, responder)
        self._submitter = submitter
        self._preprocessors = preprocessors
        self._responder = responder

    def submit(self, call: Call, inputs: Tensors | Media) -> None:
        call.record.ready_ns = now_ns = monotonic_ns()
        if isinstance(inputs, Media):
            self._responder.continue_in_task(call, self._run_media(call, inputs))
        elif call.waking or call.sla.precision or call.deployment.model.suspects.until_ns > now_ns:
            self._responder.continue_in_task(call, self._run_tensors(call, inputs))
        else:
            self._grouper.add(call, inputs)

    async def _run_tensors(self, call: Call, inputs: Tensors) -> None:
        record, decode_ns = call.record, 0
        if call.waking:  # the wait for its version is no cost of decoding
            await until_awake(call, allowed_ns(call))
        else:
            decode_ns = call.deployment.handling.usual_parse_ns(
                record.ready_ns - record.received_ns
            )
        chosen = self._submitter.choose(call, inputs, decode_ns)
        [done] = await self._run_all(call, chosen, [inputs], decode_ns)
        record.rows = done.request.rows
        self._responder.answer([call], done.outputs, done)

    async def _run_media(self, call: Call, media: Media) -> None:
        if call.waking:
            await until_awake(call, allowed_ns(call))
        candidates(call)  # raises for a precision that it lacks, before any decoding
        runs, decode_ns = await self._preprocess(call, media)
        call.record.ready_ns, call.record.rows = monotonic_ns(), len(media.items)
        chosen = self._submitter.choose(call, runs.inputs[0], decode_ns, len(media.items))
        if runs.packing and not chosen.model.routes.packing:
            runs = runs.apart()
        ran = await self._run_all(call, chosen, runs.inputs, decode_ns)
        call.items = items = runs.split([done.outputs[0] for done in ran])
        is_joined = not call.wants_items and len(media.items) > 1
        outputs = await asyncio.to_thread(items.joined) if is_joined else items.outputs[0]
        self._responder.answer([call], [outputs], max(ran, key=lambda done: done.ended_ns))

    async def _preprocess(self, call: Call, media: Media) -> tuple[ItemRuns, int]:
        deployment, record, preprocessors = call.deployment, call.record, self._preprocessors
        reader, handling = deployment.interpreter.reader(media), deployment.handling
        batching, count = deployment.model.facts.findings.batching, len(media.items)
        size_bytes = max(1, size_of(media))

        # Decoding a picture only to refuse it would take time from those that were admitted.
        expected_ns = handling.decoding.usual_ns(size_bytes, record.received_ns)
        due_ns = record.arrived_ns + (allowed_ns(call) or PATIENCE_NS)
        if (expected_ns or count > 1) and (blank := reader.blank()):
            still_ns = preprocessors.wait_ns(due_ns) + expected_ns
            self._submitter.screen(call, blank, count, expected_ns, still_ns)

        packing = None if isinstance(media, Images) else deployment.model.routes.packing
        work, runs = Preparation(reader, media.items, call.options, batching, packing), None
        while runs is None:
            left_ns = max(0, expected_ns - work.spent_ns)
            runs = await preprocessors.run(work.advance, due_ns, left_ns, size_bytes)
        handling.decoding.note(size_bytes, work.spent_ns, monotonic_ns())
        return runs, work.spent_ns

    async def _run_all(
        self, call: Call, chosen: Deployment, runs: Sequence[Tensors], decode_ns: int
    ) -> list[Completion]:
        """Run all inputs under one deadline. A failure cancels the rest."""
        run = partial(self._submitter.run, call, chosen, decode_ns=decode_ns)
        lease = chosen.leases.take()
        tasks: list[asyncio.Task[Completion]] = []
        try:
            if len(runs) == 1:
                return [await run(runs[0])]
            window = RUNS_QUEUED_WITH_DEADLINE if allowed_ns(call) else RUNS_QUEUED
            for inputs in runs:
                # Each is admitted in its own turn of the event loop.
                await (tasks[-window] if len(tasks) >= window else asyncio.sleep(0))
                if tasks and tasks[-1].done():
                    tasks[-1].result()  # raises its refusal
                tasks.append(asyncio.create_task(run(inputs, is_first=not tasks)))
            return await asyncio.gather(*tasks)
        finally:
            lease.release()
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log all but the first


async def until_awake(call: Call, within_ns: int) -> None:
    """Wait, up to this deadline, for a dormant version to load. Its load time is unknown."""
    assert call.waking
    whole_ns = 0 if call.sla.run_late else within_ns
    left_s = (call.record.arrived_ns + whole_ns - monotonic_ns()) / 1e9 if whole_ns else None
    await asyncio.wait([call.waking], timeout=left_s)
    if not call.waking.done():
        raise Overloaded(
            "This version takes no traffic, so it was not in memory. It is being loaded: retry.",
            predicted_ms=whole_ns / 1e6 + WAKE_RETRY_MS,
            retry_after_ms=WAKE_RETRY_MS,
        )
    if failure := call.waking.result():
        raise NotReady(str(failure))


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
            self._admit_live(alike)
        self._dispatcher.start_due_runs()

    def _admit_live(self, alike: Iterable[tuple[Call, Tensors]]) -> None:
        members = [member for member in alike if member[0].on_end]
        while members:
            members = members[self._admit(members) :]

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
        group = _Group(members[:count], request, routes, self._admit_live)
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
                full_ns = target.costs.usual_ns(target.max_rows * request.size // request.rows)
                if (
                    full_ns > QUICK_RUN_NS
                    or 0 < request.allowed_ns < TIGHT_RUNS * full_ns
                    or self._dispatcher.backlog_ns(target) > SHORT_BACKLOG_NS
                ):
                    return 1
                most = min(most, target.max_rows // request.rows)
                if request.tokens:
                    most = min(most, target.max_tokens // request.tokens)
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
            elif len(calls) == 1 or _is_too_late(call, calls, end):
                responder.fail(call, end)
            else:  # there may be room for some, or one of them may have failed the run
                self._admit([(call, inputs)], is_retry=not isinstance(end, _REFUSALS))
        self._loop.call_soon(self._dispatcher.start_due_runs)

    async def _recover(self, call: Call, inputs: Tensors, trouble: Unavailable) -> None:
        done = await self._submitter.run(call, call.deployment, inputs, 0, trouble=trouble)
        self._responder.answer([call], done.outputs, done)


class _Group:
    """Calls that share one place in the queue."""

    leave_queue: Callable[[bool], bool] | None = None

    def __init__(
        self,
        members: Sequence[tuple[Call, Tensors]],
        each: Request,
        routes: Routes,
        readmit: Callable[[Iterable[tuple[Call, Tensors]]], None],
    ) -> None:
        self._readmit = readmit
        self.calls: Sequence[Call]
        self.inputs: Sequence[Tensors]
        self.calls, self.inputs = zip(*members, strict=True)
        self.each = each  # the first call's request, which the others are like
        self.routes = routes
        self._lease = routes.lease() if routes.plan or routes.batched else None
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
            row_tokens=count * tuple(request.row_tokens),
            tokens=count * request.tokens,
            size_bytes=count * request.size_bytes,
            deadline_ns=deadline_ns,
            callers=[call.hold.caller for call in self.calls],
        )

    def cancel(self) -> None:
        """One call has left. If the group has not started, the others queue again without it."""
        if self.leave_queue and self.leave_queue(False):
            self.release()
            self._readmit(zip(self.calls, self.inputs, strict=True))

    def release(self) -> None:
        self.leave_queue = None
        if self._lease:
            self._lease.release()


def _is_too_late(call: Call, group: Sequence[Call], error: DuolaneError) -> bool:
    """A group expires with its oldest call, but reaches the queue timeout as a whole."""
    is_oldest = call.record.arrived_ns == min(other.record.arrived_ns for other in group)
    return isinstance(error, DeadlineExceeded) and (is_oldest or isinstance(error, QueueTimeout))
