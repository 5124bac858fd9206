"""The servable for one model: tensors, pictures or texts in, and the model's outputs back."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns

from duolane.models.errors import NotReady, Overloaded
from duolane.models.processing.media import Media
from duolane.models.spec import Tensors
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call
from duolane.server.inference.grouper import Grouper
from duolane.server.inference.preprocessing import ItemRuns, Preprocessors, prepare
from duolane.server.inference.responder import Responder
from duolane.server.inference.submitter import Submitter, allowed_ns, candidates
from duolane.server.scheduling.policy import PATIENCE_NS

# How many unbatchable images or texts of one request are queued at once. More would crowd out
# other callers, but only queued runs have their deadline promised.
RUNS_QUEUED = 4
RUNS_QUEUED_WITH_DEADLINE = 256
WAKE_RETRY_MS = 1000


class ModelServable:
    def __init__(
        self,
        grouper: Grouper,
        submitter: Submitter,
        preprocessors: Preprocessors,
        responder: Responder,
    ) -> None:
        self._grouper = grouper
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
            await _until_awake(call)
        else:
            decode_ns = call.deployment.handling.usual_parse_ns(
                record.ready_ns - record.received_ns
            )
        [done] = await self._run_all(call, [inputs], 0, decode_ns)
        record.rows = done.request.rows
        self._responder.answer([call], done.outputs, done)

    async def _run_media(self, call: Call, media: Media) -> None:
        if call.waking:
            await _until_awake(call)
        candidates(call)  # raises for a precision that it lacks, before any decoding
        runs, decode_ns = await self._preprocess(call, media)
        call.record.ready_ns, call.record.rows = monotonic_ns(), len(media.items)
        ran = await self._run_all(call, runs.inputs, len(media.items), decode_ns)
        call.items = items = runs.split([done.outputs[0] for done in ran])
        is_joined = not call.wants_items and len(media.items) > 1
        outputs = await asyncio.to_thread(items.joined) if is_joined else items.outputs[0]
        self._responder.answer([call], [outputs], max(ran, key=lambda done: done.ended_ns))

    async def _preprocess(self, call: Call, media: Media) -> tuple[ItemRuns, int]:
        deployment, record, preprocessors = call.deployment, call.record, self._preprocessors
        reader, handling = deployment.interpreter.reader(media), deployment.handling
        batching, count = deployment.model.facts.findings.batching, len(media.items)
        size_bytes = max(1, sum(map(len, media.items)))

        # Decoding a picture only to refuse it would take time from those that were admitted.
        expected_ns = handling.decoding.usual_ns(size_bytes, record.received_ns)
        due_ns = record.arrived_ns + (allowed_ns(call) or PATIENCE_NS)
        if (expected_ns or count > 1) and (blank := reader.blank()):
            still_ns = preprocessors.wait_ns(due_ns) + expected_ns
            self._submitter.screen(call, blank, count, expected_ns, still_ns)

        work = partial(prepare, reader, media, batching)
        runs, decode_ns = await preprocessors.run(work, due_ns, expected_ns, size_bytes)
        handling.decoding.note(size_bytes, decode_ns, monotonic_ns())
        return runs, decode_ns

    async def _run_all(
        self, call: Call, runs: Sequence[Tensors], rows: int, decode_ns: int
    ) -> list[Completion]:
        """Run all inputs in one precision, under one deadline. A failure cancels the rest."""
        chosen = self._submitter.choose(call, runs[0], decode_ns, rows)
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


async def _until_awake(call: Call) -> None:
    """Wait, up to the deadline, for a dormant version to load. Its load time is unknown."""
    assert call.waking
    whole_ns = 0 if call.sla.run_late else allowed_ns(call)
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
