"""Devices that a group of ranks needs all at once.

While a group has work, its devices share one *joint* timeline. Admission plans that as if one batch
ran at a time, so it never promises too much. Batches on different devices still run side by side,
unless a generation sets the pace. Afterwards each device has its own timeline again.
"""

from collections.abc import Collection, Sequence, Set
from heapq import merge
from operator import attrgetter

from duolane.server.scheduling.cadence import Kind
from duolane.server.scheduling.messages import Route, Worker
from duolane.server.scheduling.pacer import Pacer
from duolane.server.scheduling.policy import Policy
from duolane.server.scheduling.timeline import Batch, Slot, Timeline

# A timeline stays joint this long after a group was asked for, even in vain. Otherwise devices that
# are each filled up to their deadlines would never have room for the group.
LINGER_NS = 1_000_000_000


def _devices(batch: Batch) -> Sequence[str]:
    worker = batch.route.worker
    return worker.devices or (worker.device,)


def _compete(one: Batch, other: Batch) -> bool:
    return not set(_devices(one)).isdisjoint(_devices(other))


class JointTimeline(Timeline):
    is_joint = True

    def __init__(
        self, members: dict[str, Timeline], groups: Set[str], lines: Sequence[Timeline]
    ) -> None:
        """It takes the place of `members`, whose work is on `lines`. Those are not changed."""
        super().__init__()
        self.members = members
        self.groups = groups & members.keys()
        self._devices = members.keys() - groups
        self.asked_ns = 0
        self._runs = [run for line in lines for run in line.runs]
        queues = []
        for line in lines:  # a step that has started, or a run that cannot give way, stays ahead
            ends = (i + 1 for i, batch in enumerate(line.batches) if _is_fixed(batch))
            fixed = max(ends, default=0)
            self.batches += line.batches[:fixed]
            queues.append(line.batches[fixed:])
        self.batches += merge(*queues, key=attrgetter("due_ns"))
        self._note_running()
        for member in members.values():
            for claim in member.reserved.claims:
                self.reserved.add(claim)

    @property
    def runs(self) -> Sequence[Batch]:
        return self._runs

    def own(self, device: str) -> Timeline:
        return self.members[device]

    def next_up(self) -> Batch | None:
        """The first batch whose devices are free, and are wanted by none that is ahead of it."""
        busy = [run for run in self._runs if not run.route.worker.pausable]
        taken = {device for run in busy for device in _devices(run)}
        for batch in self.batches[:1] if self.cadence else self.batches:
            is_ready = batch.kind is not Kind.PROMPT and batch not in self._runs
            if is_ready and taken.isdisjoint(_devices(batch)):
                return batch
            taken.update(_devices(batch))
            if taken.issuperset(self._devices):
                break
        return None

    def take(self, batch: Batch) -> Sequence[Batch]:
        paused = [run for run in self._runs if _compete(run, batch)]
        self._runs = [*(run for run in self._runs if run not in paused), batch]
        if not batch.route.worker.pausable:  # nothing may be planned ahead of it now
            self.batches.remove(batch)
            self.batches.insert(0, batch)
        self._note_running()
        return paused

    def vacate(self, run: Batch) -> None:
        self.batches.remove(run)
        self._runs.remove(run)
        self._note_running()

    def likely_finish_ns(self, slot: Slot, now_ns: int) -> int:
        worker = slot.route.worker
        own = set(worker.devices or (worker.device,))
        beside = (batch for batch in self.batches[: slot.index] if own.isdisjoint(_devices(batch)))
        return slot.finish_ns - sum([batch.left_ns(now_ns) for batch in beside])

    def can_go_in_turn(self, now_ns: int) -> bool:
        """Whether every promise holds if only one batch runs at a time, as between steps."""
        spans = self.spans(now_ns)
        finishes = zip(self.batches, spans, self.finishes_ns(spans, now_ns), strict=True)
        return not any(
            (batch.is_promised and finish_ns > span.due_ns > now_ns)
            or (self.cadence and span.blocking_ns > self.cadence.slack_ns)
            for batch, span, finish_ns in finishes
        )

    def _note_running(self) -> None:
        self.running = min(self._runs, key=attrgetter("route.worker.pausable"), default=None)


def _is_fixed(batch: Batch) -> bool:
    is_started = batch.started_ns is not None
    return is_started and (batch.kind is Kind.STEP or not batch.route.worker.pausable)


class Devices:
    """Each device's timeline, and the pacer of each timeline that has generations."""

    def __init__(self, workers: Collection[Worker], policy: Policy) -> None:
        self._policy = policy
        self._own = {worker.device: Timeline() for worker in workers}
        self._groups = {worker.device for worker in workers if worker.devices}
        self.timelines = dict(self._own)
        self.pacers: dict[Timeline, Pacer] = {}
        self.joints: list[JointTimeline] = []
        self.lines = self._distinct()

    def reach(self, routes: Sequence[Route], now_ns: int) -> list[Route]:
        """Join the devices of these routes' groups. Returns those routes for which it could."""
        return [r for r in routes if not r.worker.devices or self.join(r.worker, now_ns)]

    def join(self, group: Worker, now_ns: int) -> bool:
        """False if that would break what generations on the devices were promised."""
        joint = self.timelines[group.device]
        if not isinstance(joint, JointTimeline):
            names = [name for name in (group.device, *group.devices) if name in self.timelines]
            lines = list(dict.fromkeys(self.timelines[name] for name in names))
            members = {n: own for n, own in self._own.items() if self.timelines[n] in lines}
            joint = JointTimeline(members, self._groups, lines)
            if pacers := [self.pacers[line] for line in lines if line in self.pacers]:
                pacer = Pacer(joint, self._policy.devices[group.device])
                pacer.take_over(pacers, members, now_ns)
                if not (pacer.keeps_pace(now_ns) and joint.can_go_in_turn(now_ns)):
                    return False
                self.pacers[joint] = pacer
            for line in lines:
                self.pacers.pop(line, None)
            for member in members.values():
                member.reserved.mirror = joint.reserved
            self.timelines.update(dict.fromkeys(members, joint))
            self.joints = [*(each for each in self.joints if each not in lines), joint]
            self.lines = self._distinct()
        joint.asked_ns = now_ns
        return True

    def part_idle(self, now_ns: int) -> None:
        """Give devices their own timelines back, once no group needs them."""
        for joint in [each for each in self.joints if now_ns - each.asked_ns > LINGER_NS]:
            if self._is_needed(joint):
                joint.asked_ns = now_ns
            else:
                self._part(joint, now_ns)

    def _is_needed(self, joint: JointTimeline) -> bool:
        pacer, groups = self.pacers.get(joint), joint.groups
        return (
            any(batch.route.worker.devices for batch in joint.batches)
            or any(joint.members[group].reserved.claims for group in groups)
            or (pacer is not None and not groups.isdisjoint(pacer.devices))
        )

    def _part(self, joint: JointTimeline, now_ns: int) -> None:
        pacer = self.pacers.pop(joint, None)
        for name, line in joint.members.items():
            line.batches = [batch for batch in joint.batches if batch.route.worker.device == name]
            line.running = next((run for run in joint.runs if run in line.batches), None)
            line.cadence = line.reserved.mirror = None
            if pacer and name in pacer.devices:
                self.pacers[line] = Pacer(line, self._policy.devices[name])
                self.pacers[line].take_over([pacer], [name], now_ns)
        self.timelines.update(joint.members)
        self.joints.remove(joint)
        self.lines = self._distinct()

    def _distinct(self) -> list[Timeline]:
        own = (line for name, line in self.timelines.items() if name not in self._groups)
        return list(dict.fromkeys(own))
