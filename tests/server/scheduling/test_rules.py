import pytest

from duolane.server.scheduling.messages import Admitted, Expire, Resume, Start, TooTight, Worker
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import MS, SEPARATE, SHARED_CPU, SHARED_GPU, STEEP, Model, of


def play(workers, arrivals, **options):
    return of(simulate(workers, arrivals, **options), arrivals)


def submit(scheduler, arrival):
    now_ns, request = arrival
    return scheduler.submit(request, now_ns)


@pytest.mark.parametrize(
    ("deadline", "mode", "lane", "reason"),
    [
        (None, None, "throughput", "slack"),
        (80, None, "throughput", "slack"),
        (79, None, "latency", "tight"),
        (13, None, "latency", "tight"),
        (500, "latency", "latency", "pinned"),
        (30, "throughput", "throughput", "pinned"),
    ],
)
def test_the_deadline_picks_the_lane_unless_it_is_pinned(deadline, mode, lane, reason):
    [outcome] = play(SHARED_CPU, [Model(SHARED_CPU).at(0, deadline, mode=mode)])
    assert (outcome.worker.mode, outcome.reason, outcome.on_time) == (lane, reason, True)


def test_an_impossible_deadline_is_told_the_fastest_time_with_handling_counted():
    model, scheduler = Model(SHARED_CPU), Scheduler(SHARED_CPU)
    assert submit(scheduler, model.at(0, 12)) == TooTight(13 * MS)
    assert submit(scheduler, model.at(0, 15, handling_ns=3 * MS)) == TooTight(16 * MS)
    assert submit(scheduler, model.at(0, 15, mode="throughput")) == TooTight(20 * MS)


def test_a_possible_deadline_behind_a_backlog_is_overload_not_impossibility():
    model = Model(SHARED_CPU)
    first, second = play(SHARED_CPU, [model.at(0, 20), model.at(1, 20)])
    assert first.on_time
    assert (second.ending, second.ended_ns) == ("overloaded", 1 * MS)


def test_the_earliest_deadline_goes_first_across_models():
    a, b = Model(SHARED_CPU), Model(SHARED_CPU)
    pinned = {"mode": "throughput"}
    arrivals = [a.at(0), a.at(1, 900, **pinned), b.at(2, 500, **pinned), a.at(3, 700, **pinned)]
    assert [o.ended_ns // MS for o in play(SHARED_CPU, arrivals)] == [20, 80, 40, 60]


def test_on_shared_cores_a_tight_request_pauses_the_batch():
    model = Model(SHARED_CPU)
    relaxed, tight = play(SHARED_CPU, [model.at(0, 800, rows=8), model.at(5, 20)])
    assert tight.ended_ns == 18 * MS
    assert (relaxed.ended_ns, relaxed.paused_ns) == (173 * MS, 13 * MS)


def test_a_tight_request_is_refused_rather_than_break_a_promise():
    model = Model(SHARED_CPU)
    promised, tight = play(SHARED_CPU, [model.at(0, 25, mode="throughput"), model.at(5, 20)])
    assert (promised.on_time, tight.ending) == (True, "overloaded")


def test_a_shared_gpu_is_never_paused_and_separate_devices_run_side_by_side():
    for workers, ended_ms in ((SHARED_GPU, 33), (SEPARATE, 18)):
        model = Model(workers)
        relaxed, tight = play(workers, [model.at(0, 800), model.at(5, 40)])
        assert (relaxed.ended_ns, tight.ended_ns) == (20 * MS, ended_ms * MS)


def test_work_is_spread_over_every_device():
    workers = [Worker(i, "throughput", f"gpu{i}") for i in range(3)]
    model = Model(workers)
    outcomes = play(workers, [model.at(0) for _ in range(6)])
    assert sorted(o.ended_ns // MS for o in outcomes) == [20, 20, 20, 40, 40, 40]


def test_under_backlog_relaxed_work_spills_only_to_a_lane_that_costs_less():
    for latency, reasons in ((13, {"slack", "spill"}), (25, {"slack"})):
        model = Model(SHARED_CPU, latency=latency)
        assert {o.reason for o in play(SHARED_CPU, [model.at(i) for i in range(8)])} == reasons


def test_under_backlog_relaxed_work_spills_to_an_idle_device():
    model = Model(SEPARATE, latency=30)
    outcomes = play(SEPARATE, [model.at(0) for _ in range(4)])
    assert [o.reason for o in outcomes] == ["slack", "slack", "spill", "slack"]


def test_a_batch_grows_only_while_every_members_deadline_holds():
    model = Model(SHARED_CPU, throughput=STEEP)
    pinned = {"mode": "throughput"}
    arrivals = [model.at(0), model.at(1, 25, **pinned), *(model.at(2, **pinned) for _ in range(20))]
    _, first, *rest = play(SHARED_CPU, arrivals)
    assert (first.batch_rows, first.ended_ns, first.on_time) == (7, 26 * MS, True)
    assert rest[-1].batch_rows == 14


def test_nothing_is_batched_when_batching_buys_nothing():
    model = Model(SHARED_CPU)
    arrivals = [model.at(0, mode="throughput") for _ in range(5)]
    assert {o.batch_rows for o in play(SHARED_CPU, arrivals)} == {1}


def test_a_batch_waits_for_company_only_on_a_busy_server_where_it_pays():
    model = Model(SHARED_GPU, latency=100, throughput={1: 10, 32: 11})
    dense = [model.at(i * 0.05) for i in range(129)]  # a run of 1, then four full batches
    ends_ms = 10 + 4 * 11
    straggler, just_after = model.at(7), model.at(ends_ms + 0.05)
    on_idle_server = model.at(200)
    *_, waited, joined, idle = play(SHARED_GPU, [*dense, straggler, just_after, on_idle_server])
    assert waited.batch_rows == joined.batch_rows == 2
    assert idle.ended_ns == 210 * MS

    sparse = [model.at(0), model.at(9), model.at(10.05)]
    assert [o.batch_rows for o in play(SHARED_GPU, sparse)] == [1, 1, 1]


def test_on_miss_run_answers_late_behind_all_promised_work():
    model = Model(SHARED_CPU)
    arrivals = [model.at(0), model.at(1, 5000), model.at(2, 5, run_late=True)]
    _, promised, late = play(SHARED_CPU, arrivals)
    assert (late.ending, late.reason) == ("answered", "late")
    assert late.ended_ns > promised.ended_ns


def test_priority_decides_who_is_refused():
    model = Model(SHARED_CPU)
    arrivals = [
        model.at(0, 40),
        model.at(0, 40, priority=2),
        model.at(0, 40),
        model.at(0, 40, priority=1),
        model.at(0, 40, priority=3),
        model.at(0, 40, priority=1),
    ]
    endings = [outcome.ending for outcome in play(SHARED_CPU, arrivals)]
    assert endings == ["answered", "evicted", "evicted", "answered", "overloaded", "answered"]


def test_nobody_is_evicted_in_vain():
    model = Model(SHARED_GPU)
    arrivals = [model.at(0, rows=8), model.at(1, 900), model.at(2, 30, priority=1)]
    endings = [outcome.ending for outcome in play(SHARED_GPU, arrivals)]
    assert endings == ["answered", "answered", "overloaded"]


@pytest.mark.parametrize(("size_bytes", "admitted"), [(0, 13), (250, 4)])
def test_the_queue_is_bounded_yet_keeps_room_for_others(size_bytes, admitted):
    busy, quiet = Model(SHARED_CPU), Model(SHARED_CPU)
    arrivals = [
        *(busy.at(0, size_bytes=size_bytes) for _ in range(50)),
        quiet.at(0),
        busy.at(0, 60),
    ]
    *flood, other, tight = play(SHARED_CPU, arrivals, limits=QueueLimits(16, size_bytes=1000))
    assert sum(outcome.ending == "answered" for outcome in flood) == admitted
    assert other.on_time and tight.on_time


def test_a_cancelled_request_frees_its_place_and_never_starts():
    model, scheduler = Model(SHARED_CPU), Scheduler(SHARED_CPU)
    running, leaving, coming = model.at(0, 30), model.at(0, 30), model.at(0, 30)
    submit(scheduler, running)
    scheduler.poll(0)
    submit(scheduler, leaving)
    assert not isinstance(submit(scheduler, coming), Admitted)
    assert scheduler.cancel(leaving[1].id) and not scheduler.cancel(running[1].id)
    route = submit(scheduler, coming).route
    scheduler.finish(route.worker, 13 * MS, 13 * MS)
    assert scheduler.poll(13 * MS) == [Start(route, [coming[1].id])]


def test_a_request_stuck_behind_a_slow_run_is_told_before_its_deadline():
    model, scheduler = Model(SHARED_CPU), Scheduler(SHARED_CPU)
    stuck = model.at(0, 40)
    for arrival in (model.at(0, 30), stuck):
        submit(scheduler, arrival)
        scheduler.poll(0)
    actions = []
    while scheduler.wake_ns < 40 * MS:
        actions += scheduler.poll(scheduler.wake_ns)
    assert actions == [Expire(stuck[1].id)]


def test_a_worker_that_answered_just_as_it_was_paused_is_resumed():
    model, scheduler = Model(SHARED_CPU), Scheduler(SHARED_CPU)
    for arrival in (model.at(0), model.at(19, 30)):
        submit(scheduler, arrival)
        scheduler.poll(arrival[0])
    scheduler.finish(SHARED_CPU[1], 19 * MS, 20 * MS)
    assert scheduler.poll(20 * MS) == [Resume(SHARED_CPU[1])]


def test_a_request_of_many_rows_never_spills_into_the_lane_that_cannot_be_paused():
    model = Model(SHARED_CPU)
    arrivals = [*(model.at(0) for _ in range(3)), model.at(1, rows=32), model.at(100, 30)]
    *_, large, tight = play(SHARED_CPU, arrivals)
    assert (large.reason, tight.on_time) == ("slack", True)
