"""How every request ends: its outputs or its error are encoded, recorded and sent."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Coroutine, Sequence
from functools import partial
from operator import attrgetter
from time import monotonic_ns
from typing import Any

from duolane.models.errors import NotReady
from duolane.models.spec import Tensors
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call
from duolane.server.telemetry.record import note_answers
from duolane.server.telemetry.recorder import Recorder
from duolane.server.transport.budget import SMALL_BYTES
from duolane.server.transport.status import for_the_caller

_RECORD = attrgetter("record")


class Responder:
    def __init__(self, recorder: Recorder, errors: Counter[str]) -> None:
        self._recorder = recorder
        self._errors = errors

    def answer(self, calls: Sequence[Call], outputs: Sequence[Tensors], run: Completion) -> None:
        """Encode, send and record the answers of calls that ran together."""
        encoded = []
        for call, own in zip(calls, outputs):  # noqa: B905  (`strict` would slow every request)
            if call.on_end:
                try:
                    if encoding := call.codec.encode(call, own):
                        self.continue_in_task(call, self._answer_later(call, encoding, run))
                    else:
                        encoded.append(call)
                except Exception as error:
                    self.fail(call, error)
        if encoded:
            self._send(encoded, run)

    def fail(self, call: Call, problem: Exception) -> None:
        if on_end := call.on_end:
            call.end()
            call.hold.release()
            record = call.record
            record.error = for_the_caller(problem, self._errors, record.id)
            record.ended_ns = monotonic_ns()
            self._recorder.failed(record)
            on_end(record.error)

    def continue_in_task(self, call: Call, step: Coroutine[Any, Any, None]) -> None:
        """For a step that has to wait. If it raises, the call fails."""
        call.work = task = asyncio.create_task(step)
        task.add_done_callback(partial(self._check, call))

    def _check(self, call: Call, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.fail(call, NotReady("The version was unloaded, or the server is stopping."))
        elif isinstance(error := task.exception(), Exception):
            self.fail(call, error)

    async def _answer_later(self, call: Call, encoding: Awaitable[None], run: Completion) -> None:
        await encoding
        self._send([call], run)

    def _send(self, calls: list[Call], run: Completion) -> None:
        """Build all replies before sending any: code runs slowly right after a system call."""
        now_ns, records, replies = monotonic_ns(), list(map(_RECORD, calls)), []
        for call, served in zip(calls, note_answers(records, run, now_ns)):  # noqa: B905
            try:
                reply = call.codec.reply(call, served)
                if reply.more or call.hold.body_bytes or len(reply.body) > SMALL_BYTES:
                    call.hold.keep_answer(reply.size_bytes)
            except Exception as error:
                self.fail(call, error)
                records.remove(call.record)
            else:
                replies.append((call.on_end, reply))
                call.end()
        self._recorder.log_answers(records, run.request.allowed_ns > 0)
        for on_end, reply in replies:
            if on_end:
                on_end(reply)
        if records:
            size_bytes = run.request.size_bytes // len(run.request.callers)
            calls[0].deployment.handling.answering.note(size_bytes, now_ns - run.ended_ns, now_ns)
            self._recorder.answered(records)
