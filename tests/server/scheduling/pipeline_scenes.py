"""Pipelines on the virtual clock: a detector, and then a classifier for each of its crops."""

import heapq
import random
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from duolane.server.scheduling.crops import ONE, CropCounts, Outcomes
from duolane.server.scheduling.messages import Admitted, Expire, Pause, Request, Resume, Start
from duolane.server.scheduling.pipelines import Promise, Stage
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.timeline import NEVER
from tests.server.scheduling.scenes import MS, SHARED_CPU, Model

PIPELINE = -1
CUTTING_NS = 2 * MS


@dataclass
class Photo:
    arrived_ns: int
    deadline_ns: int
    faces: int
    promise: Promise | None = None
    ending: str | None = None
    device_ns: int = 0
    lanes: list = field(default_factory=list)


def photos(gap_ms, deadline_ms, number=1000, seed=0):
    draw, now_ns = random.Random(seed), 0
    for _ in range(number):
        now_ns += int(draw.expovariate(1 / gap_ms) * MS)
        yield Photo(now_ns, now_ns + deadline_ms * MS, draw.randint(0, 6))


class Faces:
    """With `by_client`, each step is a request of its own, that may take all the time left."""

    def __init__(self, workers=SHARED_CPU, by_client=False, noise=0.0):
        self.scheduler, self.by_client = Scheduler(workers), by_client
        self.models = Model(workers, 4, {1: 5}), Model(workers, 10, {1: 11, 8: 80})
        self.counts, self.outcomes = CropCounts(), Outcomes()
        self._ids, self._events, self._runs, self._steps = count(10**6), [], {}, {}
        self._pace = partial(random.Random(0).lognormvariate, 0, noise)

    def play(self, arrivals):
        for photo in (arrivals := list(arrivals)):
            self._at(photo.arrived_ns, self._arrive, photo)
        while (now_ns := self._next_ns()) < NEVER:
            for worker in [worker for worker, run in self._runs.items() if run[0] == now_ns]:
                self._finish(worker, now_ns)
            while self._events and self._events[0][0] == now_ns:
                _, _, act, arguments = heapq.heappop(self._events)
                act(now_ns, *arguments)
            for action in self.scheduler.poll(now_ns):
                self._apply(action, now_ns)
        return arrivals

    def _next_ns(self):
        ends_ns = [run[0] for run in (*self._runs.values(), *self._events[:1])]
        return min(self.scheduler.wake_ns, NEVER, *ends_ns)

    def _at(self, when_ns, act, *arguments):
        heapq.heappush(self._events, (when_ns, next(self._ids), act, arguments))

    def _arrive(self, now_ns, photo):
        if not self.by_client:
            find, name = (model.routes for model in self.models)
            crops = self.counts.expect("", now_ns)
            stages = [Stage(find, ONE), Stage(name, crops, [0], CUTTING_NS)]
            whole = self._request(photo, 0, now_ns)
            verdict = self.scheduler.pipelines.admit(whole, stages, now_ns, self.outcomes.caution)
            self.outcomes.note_verdict(None if isinstance(verdict, Promise) else verdict)
            if not isinstance(verdict, Promise):
                return self._end(photo, "refused")
            photo.promise = verdict
        return self._submit(now_ns, photo, 0)

    def _request(self, photo, step, now_ns):
        model = self.models[step]
        return Request(
            next(self._ids),
            model.id if self.by_client else PIPELINE,
            model.routes,
            rows=photo.faces if step else 1,
            deadline_ns=photo.deadline_ns,
            allowed_ns=photo.deadline_ns - (now_ns if self.by_client else photo.arrived_ns),
            continues=bool(step) and not self.by_client,
        )

    def _submit(self, now_ns, photo, step):
        request = self._request(photo, step, now_ns)
        if photo.promise:
            photo.promise.release(step)
            request = self.scheduler.pipelines.place(photo.promise, step, request, now_ns)
        if isinstance(verdict := self.scheduler.submit(request, now_ns), Admitted):
            self._steps[request.id] = photo, step, request.rows
            photo.lanes.append(verdict.route.worker.mode)
        else:
            self._end(photo, "failed" if step else "refused")

    def _apply(self, action, now_ns):
        match action:
            case Start(route, ids, 0):
                rows = sum(self._steps[id][2] for id in ids)
                run_ns = int(route.costs.profiled_ns(rows) * self._pace())
                self._runs[route.worker] = [now_ns + run_ns, 0, now_ns, run_ns // rows, ids]
            case Pause(worker):
                self._runs[worker][:2] = NEVER, self._runs[worker][0] - now_ns
            case Resume(worker):
                self._runs[worker][0] = now_ns + self._runs[worker][1]
            case Expire(id):
                self._end(self._steps.pop(id)[0], "failed")
            case _:
                raise AssertionError(action)

    def _finish(self, worker, now_ns):
        *_, started_ns, row_ns, ids = self._runs.pop(worker)
        self.scheduler.finish(worker, now_ns - started_ns, now_ns)
        for photo, step, rows in map(self._steps.pop, ids):
            photo.device_ns += rows * row_ns
            if not step:
                self.counts.note("", photo.faces, now_ns)
            if photo.faces and not step:
                self._at(now_ns + CUTTING_NS, self._submit, photo, 1)
            else:
                self._end(photo, "on_time" if now_ns <= photo.deadline_ns else "late")

    def _end(self, photo, ending):
        photo.ending = ending
        if photo.promise:
            photo.promise.release_all()
            self.outcomes.note_end(
                photo.device_ns, ending in ("failed", "refused"), ending == "late"
            )


def on_time(played):
    return sum(photo.ending == "on_time" for photo in played) / len(played)


def wasted(played):
    lost_ns = sum(photo.device_ns for photo in played if photo.ending != "on_time")
    return lost_ns / sum(photo.device_ns for photo in played)
