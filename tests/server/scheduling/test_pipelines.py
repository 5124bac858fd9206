"""A pipeline's steps as one promise, on the virtual clock."""

import pytest
from msgspec.structs import replace

from duolane.server.scheduling.crops import (
    ONE,
    STALE_COUNTS_NS,
    Caution,
    Count,
    CropCounts,
    Outcomes,
)
from duolane.server.scheduling.messages import (
    Admitted,
    Displace,
    Expire,
    Start,
    TooBusy,
    TooTight,
    Worker,
)
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.pipelines import Promise, Stage
from duolane.server.scheduling.scheduler import Scheduler
from tests.server.scheduling.pipeline_scenes import Faces, on_time, photos, wasted
from tests.server.scheduling.scenes import (
    MS,
    SEPARATE,
    SHARED_CPU,
    SHARED_GPU,
    LanguageModel,
    Model,
)

MEAN_MS = 36  # of a photo's device time


def takes(ms, workers=SHARED_CPU):
    return Model(workers, latency=ms, throughput={1: ms})


def in_a_row(*models):
    return [Stage(model.routes, ONE, [i - 1] if i else []) for i, model in enumerate(models)]


def admit(scheduler, stages, deadline, caution=Caution.HOPEFUL, **options):
    now_ns, whole = takes(1).at(0, deadline, **options)
    return scheduler.pipelines.admit(whole, stages, now_ns, caution)


def step(scheduler, promise, stage, model, ms, **options):
    now_ns, request = model.at(ms, promise.deadline_ns / MS - ms, continues=stage > 0, **options)
    promise.release(stage)
    return scheduler.pipelines.place(promise, stage, request, now_ns)


def test_a_deadline_that_each_step_could_meet_but_not_their_path_is_too_tight():
    stages = in_a_row(takes(10), takes(20), takes(30))
    assert admit(Scheduler(SHARED_CPU), stages, 59) == TooTight(60 * MS)
    assert admit(Scheduler(SHARED_CPU), stages, 60).finish_ns == 60 * MS


@pytest.mark.parametrize(("workers", "ms"), [(SEPARATE, 30), (SHARED_CPU, 50)])
def test_independent_steps_overlap_only_on_separate_devices(workers, ms):
    first, branch = takes(10, workers).routes, takes(20, workers).routes
    stages = [Stage(first, ONE), Stage(branch, ONE, [0]), Stage(branch, ONE, [0])]
    assert admit(Scheduler(workers), stages, 1000).finish_ns == ms * MS


def test_slack_is_shared_by_cost_and_what_one_step_saves_goes_to_the_next():
    scheduler, models = Scheduler(SHARED_CPU), [takes(10), takes(10), takes(20)]
    promise = admit(scheduler, in_a_row(*models), 400)
    assert step(scheduler, promise, 0, models[0], 0).deadline_ns == 100 * MS
    assert step(scheduler, promise, 1, models[1], 10).share_ns == 130 * MS
    assert step(scheduler, promise, 2, models[2], 20).deadline_ns == 400 * MS


def test_each_step_gets_the_lane_that_its_own_share_calls_for():
    scheduler, models = Scheduler(SHARED_CPU), [takes(30), takes(10)]
    promise, lanes = admit(scheduler, in_a_row(*models), 120), []
    for stage, ms in enumerate((0, 30)):
        worker = scheduler.submit(
            step(scheduler, promise, stage, models[stage], ms), ms * MS
        ).route.worker
        scheduler.poll(ms * MS)
        scheduler.finish(worker, None, (ms + 30) * MS)
        lanes.append(worker.mode)
    assert lanes == ["latency", "throughput"]


def test_new_requests_leave_the_time_of_steps_to_come_until_it_is_given_up():
    scheduler, other = Scheduler(SHARED_CPU), takes(50)
    promise = admit(scheduler, in_a_row(takes(10), takes(60)), 100)
    assert isinstance(scheduler.submit(other.at(0, 90)[1], 0), TooBusy)
    assert isinstance(admit(scheduler, in_a_row(takes(25), takes(25)), 100), TooBusy)
    assert scheduler.screen(other.at(0, 200)[1], 0) is None
    promise.release_all()
    assert isinstance(scheduler.submit(other.at(0, 90)[1], 0), Admitted)


def test_a_pipeline_is_refused_if_it_would_make_a_queued_request_late():
    scheduler = Scheduler(SHARED_CPU)
    scheduler.submit(takes(80).at(0, 100)[1], 0)
    assert isinstance(admit(scheduler, in_a_row(takes(15), takes(15)), 60), TooBusy)
    assert isinstance(admit(scheduler, in_a_row(takes(5), takes(5)), 60), Promise)


@pytest.mark.parametrize("continues", [False, True])
def test_a_priority_takes_the_place_only_of_what_has_not_begun(continues):
    scheduler, model = Scheduler(SHARED_CPU), takes(60)
    waiting = replace(model.at(0, 100)[1], continues=continues)
    scheduler.submit(waiting, 0)
    urgent = admit(scheduler, in_a_row(takes(30), takes(30)), 100, priority=1)
    assert isinstance(urgent, TooBusy if continues else Promise)
    if not continues:
        urgent.release_all()
    scheduler.submit(model.at(0, 100, priority=1)[1], 0)
    assert any(isinstance(action, Displace) for action in scheduler.poll(0)) != continues


def test_a_full_queue_refuses_new_requests_but_not_a_later_step():
    scheduler, model = Scheduler(SHARED_CPU, QueueLimits(requests=1)), takes(10)
    scheduler.submit(model.at(0)[1], 0)
    assert scheduler.submit(model.at(0)[1], 0).cause == "queue_full"
    assert isinstance(scheduler.submit(model.at(0, continues=True)[1], 0), Admitted)


@pytest.mark.parametrize(("ms", "outcome"), [(300, Start), (390, Expire)])
def test_a_step_that_overruns_its_share_still_runs_while_the_whole_can_be_made(ms, outcome):
    scheduler, models = Scheduler(SHARED_CPU), [takes(10), takes(30)]
    promise = admit(scheduler, in_a_row(*models), 400)
    scheduler.submit(step(scheduler, promise, 0, models[0], 0), 0)
    assert [type(action) for action in scheduler.poll(ms * MS)] == [outcome]


@pytest.mark.parametrize(("caution", "crops"), list(zip(Caution, (1, 6), strict=True)))
def test_the_more_caution_the_more_crops_must_fit(caution, crops):
    def is_admitted(deadline):
        scheduler = Scheduler(SHARED_CPU)
        scheduler.submit(takes(400).at(0, deadline)[1], 0)
        stages = [Stage(takes(10).routes, ONE), Stage(takes(100).routes, Count(1, 3, 6), [0])]
        return isinstance(admit(scheduler, stages, deadline, caution), Promise)

    needs = 400 + 10 + 100 * crops
    assert is_admitted(needs * 1.3) and not is_admitted(needs - 1)


def generate(scheduler, worker, **promises):
    """None if it is admitted."""
    now_ns, generated = LanguageModel(worker).at(0, **promises)
    return scheduler.admit(generated.sequence, generated.routes, now_ns)


@pytest.mark.parametrize(("ms", "verdict"), [(10, Promise), (200, TooBusy)])
def test_a_later_step_that_would_hold_up_a_generation_refuses_the_whole(ms, verdict):
    steps = Worker(9, "throughput", "gpu")
    scheduler = Scheduler((*SHARED_GPU, steps))
    assert generate(scheduler, steps, gap=100) is None
    stages = in_a_row(takes(10, SHARED_GPU), takes(ms, SHARED_GPU))
    assert isinstance(admit(scheduler, stages, 10_000), verdict)


@pytest.mark.parametrize(("crops", "verdict"), [(3, Admitted), (8, TooBusy)])
def test_more_crops_than_planned_may_take_only_time_that_nobody_was_promised(crops, verdict):
    scheduler, name = Scheduler(SHARED_CPU), takes(10)
    crowd = admit(scheduler, in_a_row(takes(1), name), 100)
    assert isinstance(admit(scheduler, in_a_row(takes(1), takes(50)), 110), Promise)
    crowd.release(0)
    request = step(scheduler, crowd, 1, name, 1, rows=crops)
    assert isinstance(scheduler.submit(request, MS), verdict)


def test_one_callers_crowds_say_nothing_of_anothers_pictures_and_are_forgotten():
    counts = CropCounts()
    for crops in (40, 50, 60):
        counts.note("stadium", crops, 0)
    counts.note("door", 0, 0)
    assert [counts.expect(caller, 1) for caller in ("stadium", "door", "new")] == [
        (1, 50, 60),
        (0, 0, 0),
        ONE,
    ]
    assert counts.expect("stadium", STALE_COUNTS_NS + 1) == ONE


def test_at_twice_its_capacity_little_time_goes_to_requests_that_then_miss():
    pipeline, client = (
        Faces(by_client=by_client, noise=0.15).play(photos(MEAN_MS / 2, 190))
        for by_client in (False, True)
    )
    assert wasted(pipeline) < 0.02 < wasted(client)
    useful_ns = sum(photo.device_ns for photo in pipeline if photo.ending == "on_time")
    assert useful_ns > 0.9 * pipeline[-1].arrived_ns


def test_below_its_capacity_it_keeps_up_with_a_client_that_sees_the_crops_before_it_asks():
    pipeline, client = (
        Faces(by_client=by_client, noise=0.15).play(photos(MEAN_MS / 0.6, 190, 1500))
        for by_client in (False, True)
    )
    assert on_time(pipeline) > on_time(client) - 0.02


def test_just_past_its_capacity_it_still_hopes_for_few_crops():
    assert on_time(Faces(noise=0.15).play(photos(MEAN_MS / 1.2, 190, 1200))) > 0.8


def test_caution_rises_with_waste_or_refusals_and_falls_again():
    outcomes, levels = Outcomes(), []
    for expires_every in (100, 20, *[1000] * 2):
        for number in range(1, 501):
            outcomes.note_verdict(None)
            outcomes.note_end(MS, number % expires_every == 0, False)
        levels.append(outcomes.caution)
    assert levels[:2] == list(Caution) and levels[-1] is Caution.HOPEFUL
    for _ in range(12):
        outcomes.note_verdict(TooBusy("backlog", 0, 0))
    assert outcomes.caution is Caution.HIGH
