"""Takes an admitted call through its pipeline: each step begins once those before it have ended.

Tensors go by callbacks, since a task would cost as much as a small model's run. Pictures and texts
need threads, and go by a task for each step.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from functools import partial
from time import monotonic_ns
from typing import Any

from duolane.models.errors import DeadlineExceeded, DuolaneError, NotReady
from duolane.models.spec import Tensors
from duolane.server.execution.dispatcher import Completion
from duolane.server.execution.workers.faults import Unavailable
from duolane.server.inference.call import Call, Responder
from duolane.server.inference.pipelines.steps import Steps
from duolane.server.inference.pipelines.values import MediaValues, TensorValues
from duolane.server.inference.preprocessing import ItemOutputs
from duolane.server.inference.submitter import allowed_ns

QUICK_ROWS = 8  # the results of more are made in a thread


class _Run(ABC):
    def __init__(self, call: Call, steps: Steps, responder: Responder) -> None:
        self._call = call
        self._steps = steps
        self._responder = responder
        self._waits_for = [len(step.after) for step in steps.pipeline.steps]
        self._unended = len(self._waits_for)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._call.work = self
        for index in [index for index, count in enumerate(self._waits_for) if not count]:
            self._begin(index, self._call.record.ready_ns)

    def cancel(self) -> None:
        self._steps.give_up()
        for task in self._tasks:
            task.cancel()

    @abstractmethod
    def _run(self, index: int) -> None:
        """Have the step run, and `_end` or `_fail` called."""

    @abstractmethod
    def _finish(self) -> None:
        """Have `_answer` called."""

    def _begin(self, index: int, now_ns: int) -> None:
        if self._call.on_end:
            self._steps.progress[index].began_ns = now_ns
            try:
                self._run(index)
            except Exception as error:
                self._fail(index, error)

    def _end(self, index: int, now_ns: int) -> None:
        self._steps.progress[index].ended_ns = now_ns
        self._unended -= 1
        for later in self._steps.pipeline.followers[index]:
            self._waits_for[later] -= 1
            if not self._waits_for[later]:
                # By then the scheduler knows that this step's run is over.
                asyncio.get_running_loop().call_soon(self._begin, later, now_ns)
        if not self._unended:
            self._finish()

    def _answer(self, outputs: Tensors) -> None:
        call, whole_ns = self._call, allowed_ns(self._call)
        is_late = 0 < whole_ns < monotonic_ns() - call.record.arrived_ns
        call.record.steps = self._steps.record(False, is_late and not call.sla.run_late)
        self._responder.answer([call], [outputs], self._steps.as_one())

    def _fail(self, index: int | None, error: Exception) -> None:
        if self._call.on_end:
            if index is not None and isinstance(error, DuolaneError):
                error = self._steps.explain(index, error)
            self._call.record.steps = self._steps.record(isinstance(error, DeadlineExceeded))
            self.cancel()
            self._responder.fail(self._call, error)

    def _in_task(self, index: int | None, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(partial(self._check, index))

    def _check(self, index: int | None, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task.cancelled():
            self._fail(index, NotReady("The server is stopping."))
        elif isinstance(error := task.exception(), Exception):
            self._fail(index, error)


class TensorRun(_Run):
    def __init__(
        self,
        call: Call,
        steps: Steps,
        responder: Responder,
        values: TensorValues,
        trouble: Unavailable | None,
    ) -> None:
        """`trouble` is that of an earlier attempt at its first step."""
        super().__init__(call, steps, responder)
        self._values = values
        self._trouble = trouble
        self._is_alone = True  # no run so far was shared, so the next need not wait for company

    def _run(self, index: int) -> None:
        inputs = self._values.inputs(self._steps.pipeline.steps[index])
        if self._trouble and index == 0:
            self._in_task(index, self._recover(index, inputs, self._trouble))
            return
        try:
            self._steps.submit(index, inputs, partial(self._ran, index, inputs), self._is_alone)
        except Unavailable:
            self._in_task(index, self._recover(index, inputs, None))

    def _ran(self, index: int, inputs: Tensors, end: Completion | DuolaneError) -> None:
        if isinstance(end, Completion):
            self._is_alone = end.batch_rows == end.request.rows
            self._values.note(index, end.outputs[0])
            self._end(index, end.ended_ns)
        elif isinstance(end, Unavailable):
            self._in_task(index, self._recover(index, inputs, end))
        else:
            self._fail(index, end)

    async def _recover(self, index: int, inputs: Tensors, trouble: Unavailable | None) -> None:
        [outputs] = await self._steps.run(index, [inputs], trouble=trouble)
        self._values.note(index, outputs)
        self._end(index, monotonic_ns())

    def _finish(self) -> None:
        self._answer(self._values.outputs())


class MediaRun(_Run):
    def __init__(self, call: Call, steps: Steps, responder: Responder, values: MediaValues) -> None:
        super().__init__(call, steps, responder)
        self._values = values

    def _run(self, index: int) -> None:
        self._in_task(index, self._step(index))

    async def _step(self, index: int) -> None:
        steps, values = self._steps, self._values
        if count := values.count(steps.pipeline.steps[index]):
            runs = await values.prepare(index, steps.chosen[index])
            ran = runs.split(await steps.run(index, runs.inputs, count))
        else:
            steps.skip(index)
            ran = ItemOutputs((), ())
        ended_ns = monotonic_ns()
        await values.note(index, ran)
        self._end(index, ended_ns)

    def _finish(self) -> None:
        self._in_task(None, self._gather())

    async def _gather(self) -> None:
        call, rows = self._call, sum(each.rows for each in self._steps.progress)
        is_quick = rows <= QUICK_ROWS
        items = self._values.answer() if is_quick else await asyncio.to_thread(self._values.answer)
        is_joined = not call.wants_items and len(items.outputs) > 1
        outputs = await asyncio.to_thread(items.joined) if is_joined else items.outputs[0]
        call.items = items
        self._answer(outputs)
