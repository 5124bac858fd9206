"""A request with many rows, on the virtual clock."""

from dataclasses import replace

import pytest

from duolane.server.scheduling.messages import Start
from duolane.server.scheduling.policy import PIECE_NS
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import MS, SHARED_CPU, SHARED_GPU, Model, merged, of, on_time

ROWS, WHOLE_MS = 1024, 1024 * 20


def divisible(workers):
    model = Model(workers)
    model.routes = [replace(route, is_divisible=True) for route in model.routes]
    return model


def tiny(workers):
    return Model(workers, latency=1, throughput={1: 1, 32: 2})


@pytest.mark.parametrize("deadline", [None, 1.1 * WHOLE_MS, 3 * WHOLE_MS])
@pytest.mark.parametrize("mode", [None, "latency"])
def test_other_requests_run_between_its_pieces(deadline, mode):
    big, other = [divisible(SHARED_CPU).at(0, deadline, rows=ROWS, mode=mode)], tiny(SHARED_CPU)
    patient, pinned = (
        other.poisson(200, 10_000),
        other.poisson(200, 10_000, 2000, mode="throughput"),
    )
    outcomes = simulate(SHARED_CPU, merged(big, patient, pinned))
    assert on_time(outcomes, big) == on_time(outcomes, pinned) == 1
    assert max(each.ended_ns - each.arrived_ns for each in of(outcomes, patient)) < 2 * PIECE_NS
    assert of(outcomes, big)[0].ended_ns < 1.1 * WHOLE_MS * MS


def test_its_deadline_is_promised_for_all_its_pieces_against_later_arrivals():
    big = [divisible(SHARED_CPU).at(0, 1.5 * WHOLE_MS, rows=ROWS)]
    flood = Model(SHARED_CPU).poisson(10, 2 * WHOLE_MS, 500)
    outcomes = simulate(SHARED_CPU, merged(big, flood))
    assert on_time(outcomes, big) == 1 and on_time(outcomes, flood) > 0


def test_one_that_runs_far_slower_than_predicted_still_lets_others_in():
    model = divisible(SHARED_CPU)
    big = [model.at(0, 1.5 * WHOLE_MS, rows=ROWS)]
    others = tiny(SHARED_CPU).poisson(500, 3 * WHOLE_MS, 2000, mode="throughput")

    def run_ns(route, rows, now_ns):
        return route.costs.profiled_ns(rows) * (4 if route in model.routes else 1)

    outcomes = simulate(SHARED_CPU, merged(big, others), run_ns)
    assert of(outcomes, big)[0].ending == "answered" and on_time(outcomes, others) == 1


def test_on_a_gpu_tight_requests_fit_between_its_pieces():
    big = [divisible(SHARED_GPU).at(0, rows=ROWS)]
    tight = Model(SHARED_GPU).poisson(300, 10_000, 70)
    assert on_time(simulate(SHARED_GPU, merged(big, tight)), tight) == 1


def test_a_long_run_that_cannot_be_cut_is_paused_for_requests_without_a_deadline():
    long = [Model(SHARED_CPU, 30_000, {1: 30_000}).at(0)]
    patient = tiny(SHARED_CPU).poisson(500, 20_000)
    outcomes = of(simulate(SHARED_CPU, merged(long, patient)), patient)
    assert max(each.ended_ns - each.arrived_ns for each in outcomes) < PIECE_NS


def test_cancelling_it_midway_starts_no_further_piece():
    scheduler, (_, request) = Scheduler(SHARED_CPU), divisible(SHARED_CPU).at(0, rows=ROWS)
    scheduler.submit(request, 0)
    [start] = scheduler.poll(0)
    assert isinstance(start, Start) and 0 < start.piece_rows < ROWS
    assert scheduler.cancel(request.id)
    scheduler.finish(start.route.worker, PIECE_NS, PIECE_NS)
    assert scheduler.poll(PIECE_NS) == [] and scheduler.waiting == 0
