"""The one door for inference, whatever the protocol: preprocess, submit, postprocess, report."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic_ns
from typing import TypeVar

from msgspec import structs

from duolane.models.errors import (
    DuolaneError,
    NotReady,
    Overloaded,
)
from duolane.models.processing.media import Images, Media
from duolane.models.spec import Tensors
from duolane.server.deployments.versions.control import Lifecycle
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call, Sla
from duolane.server.inference.items import Outcome, Runs, prepare
from duolane.server.inference.model import Submitter, allowed_ns, candidates
from duolane.server.inference.preprocessing import Decoders
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.policy import PATIENCE_NS
from duolane.server.telemetry.recorder import Reporter, Served

__all__ = ["Call", "Images", "Served", "Service", "Sla"]

Answer = TypeVar("Answer")

# Of one request's pictures or texts that cannot share a run. More would crowd other callers out
# of the queue, but only those that are in it have their deadline promised.
RUNS_QUEUED = 4
RUNS_QUEUED_WITH_DEADLINE = 256

WAKE_RETRY_MS = 1000


class Service:
    def __init__(
        self,
        lifecycle: Lifecycle,
        submitter: Submitter,
        reporter: Reporter,
        decoders: Decoders,
    ) -> None:
        self._lifecycle = lifecycle
        self._submitter = submitter
        self._reporter = reporter
        self._decoders = decoders

    async def begin(
        self,
        id: str,
        arrived_ns: int,
        model: str,
        version: str | None,
        traceparent: bytes | None = None,
        caller: str = "",
    ) -> Call:
        """Pass the call to `infer` without awaiting in between, or its version may be gone."""
        served, received_ns, waking = self._lifecycle.draw(model, version), monotonic_ns(), None
        if served.is_dormant:
            waking = self._lifecycle.wake(served)
            await self._lifecycle.open(served)
        if (deployment := served.deployment) is None:
            raise served.not_ready()
        found = served.version
        return Call(id, arrived_ns, received_ns, found, deployment, traceparent, caller, waking)

    async def infer(
        self,
        call: Call,
        sla: Sla,
        inputs: Tensors | Media,
        present: Callable[[Tensors], Awaitable[Answer]],
    ) -> tuple[Answer, Served]:
        """`present` encodes the outputs. It is called here because the deadline covers it."""
        if isinstance(inputs, Media):
            return await self.interpret(call, sla, inputs, partial(_present_joined, present))
        deployment = call.deployment
        deployment.users += 1
        try:
            ready_ns = monotonic_ns()
            if call.waking:  # the wait for its version is no cost of decoding
                decode_ns = 0
                await _until_awake(call, sla)
            else:
                decode_ns = deployment.handling.usual_parse_ns(ready_ns - call.received_ns)
            if sla.precision is None:
                request, done = await self._submitter.run(call, sla, deployment, inputs, decode_ns)
            else:
                [(request, done)] = await self._run_all(call, sla, [inputs], 0, decode_ns)
            answer = await present(done.outputs)
        except DuolaneError as error:
            self._reporter.failed(call, error)
            raise
        finally:
            deployment.users -= 1
        return answer, self._reporter.answered(call, request, done, ready_ns)

    async def interpret(
        self, call: Call, sla: Sla, media: Media, present: Callable[[Outcome], Awaitable[Answer]]
    ) -> tuple[Answer, Served]:
        """As `infer`, with each picture's or text's own outputs."""
        call.deployment.users += 1
        try:
            if call.waking:
                await _until_awake(call, sla)
            candidates(call, sla)  # raises for a precision that it lacks, before any decoding
            runs, decode_ns = await self._decode(call, sla, media)
            ready_ns = monotonic_ns()
            ran = await self._run_all(call, sla, runs.inputs, len(media.items), decode_ns)
            answer = await present(runs.outcome([done.outputs for _, done in ran]))
        except DuolaneError as error:
            self._reporter.failed(call, error)
            raise
        finally:
            call.deployment.users -= 1
        request, done = max(ran, key=lambda run: run[1].ended_ns)
        request = structs.replace(request, rows=len(media.items))
        return answer, self._reporter.answered(call, request, done, ready_ns)

    async def _decode(self, call: Call, sla: Sla, media: Media) -> tuple[Runs, int]:
        deployment = call.deployment
        reader, handling = deployment.interpreter.reader(media), deployment.handling
        batching, count = deployment.model.findings.batching, len(media.items)
        size_bytes = max(1, sum(map(len, media.items)))
        # Decoding a picture only to refuse it would take time from those that were admitted.
        expected_ns = handling.decoding.usual_ns(size_bytes, call.received_ns)
        due_ns = call.arrived_ns + (allowed_ns(call, sla) or PATIENCE_NS)
        if (expected_ns or count > 1) and (blank := reader.blank()):
            still_ns = self._decoders.wait_ns(due_ns) + expected_ns
            self._submitter.screen(call, sla, blank, count, expected_ns, still_ns)
        work = partial(prepare, reader, media, batching)
        runs, decode_ns = await self._decoders.run(work, due_ns, expected_ns, size_bytes)
        handling.decoding.note(size_bytes, decode_ns, monotonic_ns())
        return runs, decode_ns

    async def _run_all(
        self, call: Call, sla: Sla, runs: Sequence[Tensors], rows: int, decode_ns: int
    ) -> list[tuple[Request, Completion]]:
        """In one precision, under one deadline. If one fails, the others give up their places."""
        chosen = self._submitter.choose(call, sla, runs[0], decode_ns, rows)
        run = partial(self._submitter.run, call, sla, chosen, decode_ns=decode_ns)
        chosen.users += 1
        tasks: list[asyncio.Task[tuple[Request, Completion]]] = []
        try:
            if len(runs) == 1:
                return [await run(runs[0])]
            window = RUNS_QUEUED_WITH_DEADLINE if allowed_ns(call, sla) else RUNS_QUEUED
            for inputs in runs:
                # Each is admitted in its own turn of the event loop.
                await (tasks[-window] if len(tasks) >= window else asyncio.sleep(0))
                if tasks and tasks[-1].done():
                    tasks[-1].result()  # raises its refusal
                tasks.append(asyncio.create_task(run(inputs, is_first=not tasks)))
            return await asyncio.gather(*tasks)
        finally:
            chosen.users -= 1
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log all but the first


async def _present_joined(
    present: Callable[[Tensors], Awaitable[Answer]], outcome: Outcome
) -> Answer:
    is_one = len(outcome.outputs) == 1
    return await present(outcome.joined() if is_one else await asyncio.to_thread(outcome.joined))


async def _until_awake(call: Call, sla: Sla) -> None:
    """The first load since the start has not been timed, so the request waits for what it can."""
    assert call.waking
    whole_ns = 0 if sla.run_late else allowed_ns(call, sla)
    left_s = (call.arrived_ns + whole_ns - monotonic_ns()) / 1e9 if whole_ns else None
    await asyncio.wait([call.waking], timeout=left_s)
    if not call.waking.done():
        raise Overloaded(
            "This version takes no traffic, so it was not in memory. It is being loaded: retry.",
            predicted_ms=whole_ns / 1e6 + WAKE_RETRY_MS,
            retry_after_ms=WAKE_RETRY_MS,
        )
    if failure := call.waking.result():
        raise NotReady(str(failure))
