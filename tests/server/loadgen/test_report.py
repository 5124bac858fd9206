from collections.abc import Callable

import pytest

from duolane.server.loadgen.arrivals import PlannedRequest, RequestClass
from duolane.server.loadgen.report import (
    NO_ANSWER,
    LoadReport,
    Percentiles,
    RequestResult,
    find_capacity,
    percentiles,
    summarize,
    verdict,
)

TIGHT, BULK = RequestClass("tight", 10), RequestClass("bulk", None)


def test_only_a_200_within_its_deadline_is_on_time() -> None:
    tight = PlannedRequest(0, TIGHT)
    outcomes = [
        RequestResult(tight, 200, 10, "latency"),
        RequestResult(tight, 200, 11, "throughput"),
        RequestResult(tight, 429, 1),
        RequestResult(tight, 429, 2),
        RequestResult(tight, 504, 9),
        RequestResult(tight, NO_ANSWER, 3),
        RequestResult(PlannedRequest(0, BULK), 200, 900, "throughput"),
    ]
    report = summarize(outcomes, [TIGHT, BULK], seconds=1)
    summary = report.classes["tight"]
    assert (summary.on_time, summary.late, summary.unanswered) == (1, 1, 1)
    assert summary.refused == {429: 2, 504: 1}
    assert summary.refusal_ms and summary.refusal_ms.p50 == 2
    assert summary.latency_ms and summary.latency_ms.p50 == 10
    assert report.total.lanes == {"latency": 1, "throughput": 2}
    assert (report.rate, report.goodput, report.worst_share) == (7, 2, 1 / 6)


def test_working_off_a_backlog_does_not_pass_for_goodput() -> None:
    one_a_second = [RequestResult(PlannedRequest(0, BULK), 200, 1000 * n) for n in (1, 2, 3, 4)]
    assert summarize(one_a_second, [BULK], seconds=1).goodput == 1


def test_percentiles_are_by_nearest_rank() -> None:
    assert percentiles(range(200, 0, -1)) == Percentiles(100, 190, 198, 200)
    assert percentiles([]) is None


def server_holding(limit: float) -> Callable[[float], LoadReport]:
    """Above `limit` it fails the tight class, which is too small to show in the total."""

    def run_at(rate: float) -> LoadReport:
        bulk = [RequestResult(PlannedRequest(0, BULK), 200, 1)] * 99
        tight = RequestResult(PlannedRequest(0, TIGHT), 200 if rate <= limit else 429, 1)
        return summarize([tight, *bulk], [TIGHT, BULK], seconds=100 / rate)

    return run_at


@pytest.mark.parametrize("limit", [15, 70, 130, 5000])
def test_the_search_brackets_the_capacity_within_a_tenth(limit: float) -> None:
    capacity = find_capacity(server_holding(limit), guess=100)
    assert capacity.held and capacity.failed
    assert capacity.held.rate <= limit < capacity.failed.rate <= 1.1 * capacity.held.rate


def test_the_search_gives_up_on_a_deadline_that_no_rate_meets() -> None:
    capacity = find_capacity(server_holding(0), guess=80)
    assert verdict(capacity) == "No rate kept 95% of each class on time, down to 10.0 requests/s."


def test_a_search_that_finds_no_limit_claims_only_a_bound() -> None:
    assert "at least" in verdict(find_capacity(server_holding(float("inf")), guess=1))
