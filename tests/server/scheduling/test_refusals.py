"""A refusal is given only when it is true, and names its real cause."""

from duolane.server.scheduling.estimator import STALE_NS, WINDOW
from duolane.server.scheduling.messages import Admitted, TooTight
from duolane.server.scheduling.scheduler import Scheduler
from tests.server.scheduling.scenes import MS, SHARED_CPU, Model
from tests.server.scheduling.test_rules import submit


def in_doubt():
    """Timed at 1154 ms on a busy machine."""
    model = Model(SHARED_CPU[1:], throughput={1: 1154})
    model.routes[0].costs.doubt = 16
    return model, model.routes[0].costs, Scheduler(SHARED_CPU)


def test_a_cost_in_doubt_is_tried_on_an_idle_device_and_then_known():
    model, costs, scheduler = in_doubt()
    assert submit(scheduler, model.at(0, 700)).is_trial
    for _ in range(2):
        costs.confirm(1, 443 * MS)
    verdict = submit(Scheduler(SHARED_CPU), model.at(0, 700))
    assert isinstance(verdict, Admitted) and not verdict.is_trial
    refusal = submit(Scheduler(SHARED_CPU), model.at(0, 400))
    assert isinstance(refusal, TooTight) and round(refusal.fastest_ns / MS) == 443


def test_a_cost_in_doubt_gives_a_429_if_it_cannot_be_tried_and_a_422_only_past_all_doubt():
    model, costs, scheduler = in_doubt()
    assert isinstance(submit(scheduler, model.at(0, 50)), TooTight)
    costs.disturbed_ns = 0
    assert submit(scheduler, model.at(1, 700)).cause == "unmeasured"
    submit(scheduler, model.at(5000))
    assert submit(scheduler, model.at(5000, 700)).cause == "unmeasured"


def observe(model, ms):
    for _ in range(WINDOW):
        model.routes[0].costs.observe(1, ms * MS, 0, 0)


def test_other_work_is_blamed_only_if_the_request_would_fit_without_it():
    model, scheduler = Model(SHARED_CPU[1:]), Scheduler(SHARED_CPU)
    observe(model, 30)
    submit(scheduler, model.at(0, is_probe=True))
    scheduler.poll(0)
    assert submit(scheduler, model.at(0, 25)).cause == "slow"
    assert submit(scheduler, model.at(0, 40)).cause == "timing"
    assert scheduler.submit(model.at(0, 40)[1], 15 * MS).cause == "delayed"
    submit(scheduler, model.at(0))
    assert submit(scheduler, model.at(0, 40)).cause == "backlog"


def test_a_deadline_that_the_model_has_kept_before_is_not_refused_for_good():
    model = Model(SHARED_CPU[1:])
    observe(model, 10)
    observe(model, 30)
    assert submit(Scheduler(SHARED_CPU), model.at(0, 15)).cause == "slow"
    assert isinstance(submit(Scheduler(SHARED_CPU), model.at(STALE_NS / MS + 1, 15)), Admitted)
