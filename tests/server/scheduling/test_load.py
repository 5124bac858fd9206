"""Sustained traffic on the virtual clock."""

import pytest

from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import (
    MS,
    SHARED_CPU,
    SHARED_GPU,
    STEEP,
    Model,
    merged,
    of,
    on_time,
)


def test_relaxed_overload_leaves_room_for_tight_arrivals():
    model = Model(SHARED_CPU)
    tight = model.poisson(gap=60, until=30_000, deadline=60, seed=1)
    relaxed = model.poisson(gap=8, until=30_000, deadline=800, seed=2)
    outcomes = simulate(SHARED_CPU, merged(tight, relaxed))
    assert on_time(outcomes, tight) > 0.97
    assert sum(outcome.on_time for outcome in outcomes) * 13 > 0.95 * 30_000


def test_on_a_shared_gpu_batches_stay_short_enough_for_tight_traffic():
    def play(with_tight):
        model = Model(SHARED_GPU, latency=3, throughput={1: 4, 64: 40})
        tight = model.poisson(gap=50, until=10_000, deadline=15, seed=1) if with_tight else []
        relaxed = model.poisson(gap=0.7, until=10_000, deadline=500, seed=2)
        outcomes = simulate(SHARED_GPU, merged(tight, relaxed))
        settled = [o for o in of(outcomes, relaxed) if o.arrived_ns > 1000 * MS]
        return outcomes, tight, max(outcome.batch_rows for outcome in settled)

    outcomes, tight, largest = play(with_tight=True)
    assert on_time(outcomes, tight) > 0.95
    assert 1 < largest < play(with_tight=False)[2] / 4


def test_a_short_deadline_passes_a_long_batch_while_there_is_time_to_spare():
    model = Model(SHARED_CPU, latency=4, throughput={1: 4, 64: 40})
    short = model.poisson(gap=50, until=10_000, deadline=20, seed=1)
    relaxed = model.poisson(gap=1, until=10_000, deadline=500, seed=2)
    assert on_time(simulate(SHARED_CPU, merged(short, relaxed)), short) > 0.95


@pytest.mark.parametrize("curve", [STEEP, {1: 10, 2: 22, 32: 41}])
def test_overload_does_not_shrink_the_batches(curve):
    model = Model(SHARED_CPU, latency=10, throughput=curve)
    outcomes = simulate(SHARED_CPU, model.poisson(gap=0.6, until=5000, deadline=300))
    assert sum(outcome.on_time for outcome in outcomes) > 0.85 * 5000 * 32 / 41


def test_a_flood_of_tight_requests_does_not_starve_those_without_a_deadline():
    model = Model(SHARED_CPU)
    patient = model.poisson(gap=500, until=20_000, seed=1)
    outcomes = simulate(SHARED_CPU, merged(patient, model.poisson(4, 20_000, deadline=60)))
    assert all(o.on_time and o.ended_ns - o.arrived_ns < 2000 * MS for o in of(outcomes, patient))


@pytest.mark.parametrize("deadline", [150, None])
def test_a_busy_model_does_not_starve_a_quiet_costly_one(deadline):
    busy = Model(SHARED_CPU, latency=1, throughput={1: 1})
    quiet = Model(SHARED_CPU, latency=30, throughput={1: 30})
    rare = quiet.poisson(gap=300, until=10_000, deadline=deadline, seed=1)
    outcomes = simulate(
        SHARED_CPU,
        merged(rare, busy.poisson(0.5, 10_000, deadline=deadline)),
        limits=QueueLimits(256),
    )
    assert on_time(outcomes, rare) > 0.9
    assert max(o.ended_ns - o.arrived_ns for o in of(outcomes, rare)) < 1200 * MS


@pytest.mark.parametrize("costs", [{"latency": 13}, {"latency": 8, "throughput": STEEP}])
def test_auto_does_as_well_as_the_better_pinned_mode(costs):
    def goodput(mode):
        model = Model(SHARED_CPU, **costs)
        gap = min(route.costs.batched_row_ns() for route in model.routes) / MS / 1.5
        tight = model.poisson(4 * gap, 10_000, deadline=60, seed=1, mode=mode)
        relaxed = model.poisson(gap * 4 / 3, 10_000, deadline=800, seed=2, mode=mode)
        return sum(outcome.on_time for outcome in simulate(SHARED_CPU, merged(tight, relaxed)))

    assert goodput(None) >= 0.95 * max(goodput("latency"), goodput("throughput"))


def test_estimates_follow_a_machine_that_slows_down_and_recovers():
    def run_time(route, rows, now_ns):
        return route.costs.profiled_ns(rows) * (3 if 5000 * MS < now_ns < 10_000 * MS else 1)

    arrivals = Model(SHARED_CPU).poisson(gap=10, until=15_000, deadline=300)
    outcomes = simulate(SHARED_CPU, arrivals, run_time)
    slow = [o for o in outcomes if 6000 * MS < o.arrived_ns < 9500 * MS]
    assert all(outcome.on_time or outcome.ending == "overloaded" for outcome in slow)
    assert sum(o.on_time for o in outcomes if o.arrived_ns > 11_000 * MS) * 13 > 0.95 * 4000


@pytest.mark.parametrize("slow_runs", [1, 20])
def test_slow_runs_do_not_lock_a_model_out(slow_runs):
    def run_time(route, rows, now_ns):
        return route.costs.profiled_ns(rows) * (7 if now_ns < slow_runs * 100 * MS else 1)

    model = Model(SHARED_CPU)
    slow = [model.at(100 * i, mode="latency") for i in range(slow_runs)]
    later = [model.at(100 * i, 20) for i in range(slow_runs, slow_runs + 30)]
    endings = [o.ending for o in of(simulate(SHARED_CPU, slow + later, run_time), later)]
    assert "too_tight" not in endings
    assert set(endings if slow_runs == 1 else endings[-5:]) == {"answered"}


def test_under_overload_many_shapes_still_share_batches():
    shapes = [Model(SHARED_CPU, latency=7, throughput={1: 7, 32: 160}) for _ in range(7)]
    for shape in shapes:
        shape.id = shapes[0].id
    streams = [shape.poisson(28, 5000, deadline=300, seed=i) for i, shape in enumerate(shapes)]
    answered = [o for o in simulate(SHARED_CPU, merged(*streams)) if o.on_time]
    assert len(answered) > 1.25 * 5000 / 7
