from types import SimpleNamespace

import pytest

from duolane.server.deployments.versions import states
from duolane.server.deployments.versions.states import STATUS, TRANSITIONS, State, VersionEntry


def test_every_state_can_be_reached_is_told_to_callers_and_only_deleted_is_final():
    assert {following for _, following in TRANSITIONS.values()} == set(State) == set(STATUS)
    left = {state for sources, _ in TRANSITIONS.values() for state in sources}
    assert set(State) - left == {states.DELETED}


def test_a_move_hands_back_the_deployment_and_one_that_is_not_in_the_table_is_refused():
    entry = VersionEntry(SimpleNamespace(name="m", number=1, fault=None), states.LOADING)
    entry.serve(deployment := object())
    assert (entry.delete(), entry.deployment) == (deployment, None)
    assert "deleted" in str(entry.not_ready())
    with pytest.raises(AssertionError, match="cannot serve while it is DELETED"):
        entry.serve(deployment)
