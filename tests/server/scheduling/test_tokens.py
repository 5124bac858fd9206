"""Requests whose costs go by their tokens, on the virtual clock."""

from copy import deepcopy
from dataclasses import replace

from msgspec import structs

from duolane.server.scheduling.messages import Admitted, Start, TooTight
from duolane.server.scheduling.policy import PIECE_NS
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import MS, SHARED_CPU, Model, merged, of, on_time

MS_BY_TOKENS = {4: 2, 16: 4, 64: 13, 256: 50}


def encoder():
    model = Model(SHARED_CPU, throughput=MS_BY_TOKENS)
    costs = next(route.costs for route in model.routes if route.worker.mode == "throughput")
    model.routes = [
        replace(
            route,
            costs=deepcopy(costs),
            is_divisible=True,
            max_tokens=512,
            max_rows=32 if route.max_rows > 1 else 1,
        )
        for route in model.routes
    ]
    return model


def texts(arrival, *lengths):
    at_ns, request = arrival
    return at_ns, structs.replace(
        request, rows=len(lengths), row_tokens=lengths, tokens=sum(lengths)
    )


def test_a_deadline_that_suits_a_short_text_is_too_tight_for_a_long_one():
    model = encoder()
    assert isinstance(Scheduler(SHARED_CPU).submit(texts(model.at(0, 20), 10)[1], 0), Admitted)
    assert isinstance(Scheduler(SHARED_CPU).submit(texts(model.at(0, 20), 200)[1], 0), TooTight)


def test_a_batch_is_bounded_by_its_tokens():
    model = encoder()
    arrivals = [texts(model.at(0, None), 100) for _ in range(21)]
    assert max(each.batch_rows for each in simulate(SHARED_CPU, arrivals)) == 5


def test_a_long_request_is_cut_between_its_texts_into_pieces_of_like_cost():
    scheduler, lengths = Scheduler(SHARED_CPU), (10,) * 100 + (400,) * 5
    scheduler.submit(texts(encoder().at(0, None), *lengths)[1], 0)
    pieces, now_ns = [], 0
    while actions := scheduler.poll(now_ns):
        [start] = [action for action in actions if isinstance(action, Start)]
        batch = scheduler.started(start.route.worker)
        assert batch.size == sum(lengths[sum(pieces) :][: start.piece_rows])
        assert PIECE_NS / 2 < batch.cost_ns <= PIECE_NS
        pieces.append(start.piece_rows)
        scheduler.finish(start.route.worker, batch.cost_ns, now_ns := now_ns + batch.cost_ns)
    assert sum(pieces) == len(lengths)


def test_short_queries_are_on_time_beside_bulk_that_never_ends():
    model = encoder()
    bulk = [texts(model.at(300 * i, None), *(55,) * 32) for i in range(40)]
    queries = [texts(arrival, 9) for arrival in model.poisson(30, 10_000, 25)]
    outcomes = simulate(SHARED_CPU, merged(bulk, queries))
    assert on_time(outcomes, queries) == on_time(outcomes, bulk) == 1
    assert max(each.ended_ns for each in of(outcomes, bulk)) < 16_000 * MS
