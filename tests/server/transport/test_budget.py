import weakref
from collections import Counter

import numpy as np
import pytest

from duolane.models.errors import Overloaded
from duolane.server.transport.budget import Budget, Hold
from duolane.server.transport.status import for_the_caller

MIB = 1 << 20


@pytest.fixture
def budget():
    return Budget(1024 * MIB)


def hold(budget, caller="a", body_mib=0, answer_mib=0, model="m"):
    held = Hold(budget)
    held.caller, held.model = caller, model
    held.add(int(body_mib * MIB))
    if answer_mib:
        held.keep_answer(answer_mib * MIB)
    return held


def test_unread_answers_stay_within_the_budget_and_leave_room_for_bodies(budget):
    for _ in range(3):
        hold(budget, answer_mib=229)
    with pytest.raises(Overloaded, match="--max-queue-mib"):
        hold(budget, answer_mib=229)
    for _ in range(400):
        hold(budget, body_mib=0.6)


def test_the_only_answer_fits_whatever_its_size_and_keeps_no_body_out(budget):
    hold(budget, answer_mib=2000)
    for _ in range(2):
        hold(budget, body_mib=100)


def test_large_answers_leave_room_for_the_same_callers_smaller_ones(budget):
    for size_mib in (256, 256, 256, 64, 64):
        hold(budget, answer_mib=size_mib)
    assert budget.answer_bytes == 896 * MIB


@pytest.mark.parametrize(
    ("kind", "count", "others"), [("body_mib", 16, "bcde"), ("answer_mib", 14, "bc")]
)
def test_a_caller_who_has_taken_it_all_keeps_out_only_itself(budget, kind, count, others):
    for _ in range(count):
        hold(budget, **{kind: 64})
    with pytest.raises(Overloaded):
        hold(budget, **{kind: 1})
    for caller in others:
        hold(budget, caller, **{kind: 64})
    with pytest.raises(Overloaded):
        hold(budget, "f", **{kind: 1})


def test_only_a_caller_with_unread_answers_of_a_model_is_refused_before_it_runs(budget):
    for _ in range(3):
        hold(budget, answer_mib=229)
    with pytest.raises(Overloaded):
        budget.check_room_to_answer("a", "m")
    budget.check_room_to_answer("b", "m")
    budget.check_room_to_answer("a", "other")


def test_a_refusal_keeps_none_of_its_requests_tensors(budget):
    def refuse(tensor):
        raise budget.full()

    kept = weakref.ref(tensor := np.ones(3))
    try:
        refuse(tensor)
    except Overloaded as problem:
        error = for_the_caller(problem, Counter())
    del tensor
    assert error.code == "overloaded" and kept() is None


def test_nothing_is_remembered_of_a_model_or_a_caller_whose_answers_are_gone(budget):
    for number in range(100):
        hold(budget, f"caller-{number}", 1, 1, f"model-{number}").release()
    assert budget == Budget(1024 * MIB) and not budget.by_caller
