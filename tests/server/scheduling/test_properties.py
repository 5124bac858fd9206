import random
from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.server.scheduling.messages import Start, Worker
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import FLAT, SEPARATE, SHARED_CPU, SHARED_GPU, STEEP, Model

TWO_GPUS = (*SHARED_GPU, Worker(2, "latency", "gpu2"), Worker(3, "throughput", "gpu2"))

requests = st.fixed_dictionaries(
    {
        "deadline": st.sampled_from([None, 5, 15, 30, 45, 60, 100, 250, 800]),
        "rows": st.sampled_from([1, 1, 1, 2, 5, 40]),
        "mode": st.sampled_from([None, None, "latency", "throughput"]),
        "run_late": st.sampled_from([False, False, True]),
        "priority": st.integers(0, 2),
        "alone": st.sampled_from([False, False, False, True]),
    }
)


@st.composite
def scenes(draw):
    workers = draw(st.sampled_from([SHARED_CPU, SHARED_GPU, SEPARATE, TWO_GPUS]))
    costs = st.tuples(st.sampled_from([2, 13, 30]), st.sampled_from([FLAT, STEEP, {1: 3}]))
    models = [Model(workers, *pair) for pair in draw(st.lists(costs, min_size=1, max_size=3))]
    kinds = draw(st.lists(requests, min_size=1, max_size=6))
    dice = random.Random(draw(st.integers(0, 1000)))
    gap = draw(st.sampled_from([0.1, 2, 10, 40]))
    times = accumulate(dice.expovariate(1 / gap) for _ in range(80))
    arrivals = [dice.choice(models).at(ms, **dice.choice(kinds)) for ms in times]
    return workers, arrivals, QueueLimits(draw(st.sampled_from([8, 1024])))


@settings(max_examples=200)
@given(scenes(), st.integers(0, 1000))
def test_every_request_ends_exactly_once_however_wrong_the_costs(scene, seed):
    workers, arrivals, limits = scene
    dice = random.Random(seed)

    def run_time(route, rows, now_ns):
        return 1 + int(route.costs.profiled_ns(rows) * dice.lognormvariate(0, 1))

    outcomes = simulate(workers, arrivals, run_time, limits)
    assert sorted(o.request.id for o in outcomes) == sorted(r.id for _, r in arrivals)
    for outcome in outcomes:
        if outcome.ending == "expired":
            assert outcome.ended_ns <= outcome.request.deadline_ns and not outcome.request.run_late
        if outcome.ending == "answered":
            assert outcome.request.mode in (None, outcome.worker.mode)
            assert not outcome.request.alone or outcome.batch_rows == outcome.request.rows


@settings(max_examples=300)
@given(scenes())
def test_with_exact_costs_no_admitted_request_is_late(scene):
    workers, arrivals, limits = scene
    for outcome in simulate(workers, arrivals, limits=limits):
        assert outcome.ending != "expired"
        if outcome.ending == "answered" and outcome.reason != "late":
            assert outcome.on_time


@settings(max_examples=100)
@given(scenes())
def test_the_short_cut_on_an_idle_server_decides_as_the_long_way_does(scene):
    workers, arrivals, limits = scene
    (now_ns, first), (later_ns, second) = arrivals[:2]
    short, long = Scheduler(workers, limits), Scheduler(workers, limits)
    started, verdict = short.start_if_idle(first, now_ns), long.submit(first, now_ns)
    actions = long.poll(now_ns)
    if started:
        assert (verdict, actions) == (started, [Start(started.route, [first.id])])
        assert short.start_if_idle(second, later_ns) is None
    else:
        assert (short.submit(first, now_ns), short.poll(now_ns)) == (verdict, actions)
    assert short.submit(second, later_ns) == long.submit(second, later_ns)
    assert short.poll(later_ns) == long.poll(later_ns)
