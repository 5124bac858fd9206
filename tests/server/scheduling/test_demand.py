"""When a request is better sent to a cheaper form of its model."""

from duolane.server.scheduling.messages import Admitted
from duolane.server.scheduling.scheduler import Scheduler
from tests.server.scheduling.scenes import SHARED_CPU, Model


def affords(scheduler, model, deadline, at=0):
    now_ns, request = model.at(at, deadline)
    return scheduler.can_afford(request, model.id, now_ns)


def filled(model, deadline):
    """A scheduler with no room for another such request, and those that it has admitted."""
    scheduler, admitted = Scheduler(SHARED_CPU), []
    while affords(scheduler, model, deadline):
        admitted.append(model.at(0, deadline)[1])
        assert isinstance(scheduler.submit(admitted[-1], 0), Admitted)
    return scheduler, admitted


def test_a_deadline_that_is_too_tight_costs_no_other_request_its_accuracy():
    scheduler, model = Scheduler(SHARED_CPU), Model(SHARED_CPU, latency=13)
    assert not affords(scheduler, model, deadline=12)
    assert affords(scheduler, model, deadline=14)


def test_after_a_miss_the_cheaper_form_serves_until_half_of_the_backlog_has_gone():
    model = Model(SHARED_CPU)
    scheduler, admitted = filled(model, deadline=800)
    for request in admitted[-len(admitted) // 4 :]:
        scheduler.cancel(request.id)
    assert scheduler.screen(model.at(0, 800)[1], 0) is None
    assert not affords(scheduler, model, deadline=800)
    for request in admitted[len(admitted) // 4 :]:
        scheduler.cancel(request.id)
    assert affords(scheduler, model, deadline=800)


def test_a_longer_deadline_than_the_one_that_was_missed_keeps_its_accuracy():
    model = Model(SHARED_CPU)
    scheduler, _ = filled(model, deadline=800)
    assert affords(scheduler, model, deadline=8000)


def test_an_old_miss_is_forgotten():
    model = Model(SHARED_CPU)
    scheduler, admitted = filled(model, deadline=8000)
    for request in admitted[-len(admitted) // 4 :]:
        scheduler.cancel(request.id)
    assert not affords(scheduler, model, deadline=8000, at=1000)
    assert affords(scheduler, model, deadline=8000, at=6000)
