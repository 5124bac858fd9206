"""Times a plan in turns with ONNX Runtime, in the workers that would serve with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from time import monotonic_ns

from duolane.server.deployments.profiling import Profiler, RunTiming

FEWEST_ROUNDS = 3
MOST_ROUNDS = 15
TIMING_BUDGET_NS = 200_000_000
LONGEST_NS = 3_000_000_000  # on a server so busy that each run waits for its turn

# A run this short is timed again at once, since the other's has just cooled its caches.
SHORT_NS = 2_000_000

CLEARLY_SLOWER = 1.25

# Past this many times as slow, a plan is no use for as long as the machine stays busy.
MOST_EXCUSED = 3


@dataclass(frozen=True, slots=True)
class Comparison:
    plan_ns: int
    session_ns: int
    is_disturbed: bool  # so it is to be run again on a quiet machine

    @classmethod
    def of(cls, plan: Sequence[RunTiming], session: Sequence[RunTiming]) -> "Comparison":
        """A plan's threads wait for each other, so a busy machine slows it far more than a session.

        It is therefore judged without the time that its threads spent waiting for a processor.
        """
        best, baseline = min(plan), min(session)
        plan_ns = best.run_ns
        if best.is_disturbed:
            undisturbed_ns = median(timing.run_ns - timing.delay_ns for timing in plan)
            # Not below the session's: a guess must not draw relaxed requests to the plan.
            plan_ns = min(
                plan_ns, max(int(undisturbed_ns), baseline.run_ns, plan_ns // MOST_EXCUSED)
            )
        return cls(plan_ns, baseline.run_ns, best.is_disturbed or baseline.is_disturbed)

    @property
    def relative_cost(self) -> float:
        return self.plan_ns / self.session_ns

    @property
    def is_lost(self) -> bool:
        return self.relative_cost > CLEARLY_SLOWER

    @property
    def verdict(self) -> str:
        return (
            f"OpenCL is slower than ONNX Runtime on this device: {self.plan_ns / 1e6:.3g} ms "
            f"against {self.session_ns / 1e6:.3g} ms."
        )


async def compare(plan: Profiler, session: Profiler) -> Comparison:
    started_ns = monotonic_ns()
    for rounds in range(1, MOST_ROUNDS + 1):
        for profiler in (plan, session):
            await profiler.run(must_watch=profiler is plan)
            if min(profiler.timings[1]).run_ns < SHORT_NS:
                await profiler.run(must_watch=profiler is plan)
        spent_ns = rounds * (min(plan.timings[1]).run_ns + min(session.timings[1]).run_ns)
        is_enough = spent_ns > TIMING_BUDGET_NS or monotonic_ns() - started_ns > LONGEST_NS
        if rounds >= FEWEST_ROUNDS and is_enough:
            break
    return Comparison.of(plan.timings[1], session.timings[1])
