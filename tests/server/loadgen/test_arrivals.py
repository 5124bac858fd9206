import statistics
from collections import Counter
from itertools import pairwise

import pytest

from duolane.models.errors import BadInput
from duolane.server.loadgen.arrivals import RequestClass, assign, parse_mix, poisson, replay


def test_poisson_arrivals_have_the_rate_asked_for_and_exponential_gaps() -> None:
    times = poisson(rate=1000, seconds=10)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert len(times) == 10_000
    assert min(gaps) >= 0 and times[-1] <= 10
    assert statistics.stdev(gaps) == pytest.approx(statistics.mean(gaps), rel=0.05)


def test_the_seed_decides_the_arrivals() -> None:
    assert poisson(10, 1, seed=1) == poisson(10, 1, seed=1) != poisson(10, 1, seed=2)


def test_a_replay_keeps_the_bursts_and_takes_the_new_rate() -> None:
    assert replay([0, 10, 20, 90, 100], rate=4, seconds=1) == pytest.approx([0, 0.1, 0.2, 0.9])


def test_a_replay_can_start_midway_and_wraps_around() -> None:
    times = replay([0, 10, 20, 90, 100], rate=4, seconds=1, start=0.5)
    assert times == pytest.approx([0, 0.7, 0.8, 0.9])


def test_a_burst_with_one_timestamp_is_sent_at_once() -> None:
    assert replay([0, 0, 0, 0, 5], rate=3, seconds=1) == [0, 0, 0]


@pytest.mark.parametrize(
    ("rate", "seconds"), [(0, 1), (-5, -1), (0.1, 1), (float("nan"), 1), (float("inf"), 1)]
)
def test_a_run_with_no_requests_or_too_many_is_refused(rate: float, seconds: float) -> None:
    with pytest.raises(BadInput, match="rate"):
        poisson(rate, seconds)


def test_deadlines_are_read_with_or_without_name_share_and_priority() -> None:
    assert parse_mix(["2.5", "tight=60ms:25%:1", "none:75", "bulk=0"]) == [
        RequestClass("2.5 ms", 2.5),
        RequestClass("tight", 60, share=25, priority=1),
        RequestClass("no deadline", None, share=75),
        RequestClass("bulk", None),
    ]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(["-5"], "is not"), (["soon"], "is not"), (["60:0"], "share of 0"), (["6", "6"], "Two")],
)
def test_a_bad_deadline_is_explained(texts: list[str], cause: str) -> None:
    with pytest.raises(BadInput, match=cause):
        parse_mix(texts)


def test_classes_are_dealt_in_their_exact_shares_all_through_the_run() -> None:
    arrivals = assign(range(400), parse_mix(["a=1:1", "b=2:3"]))
    names = [arrival.request_class.name for arrival in arrivals]
    assert Counter(names) == {"a": 100, "b": 300}
    assert 35 < names[:200].count("a") < 65
