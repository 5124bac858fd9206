from duolane.server.deployments.faults.suspects import (
    FIRST_QUARANTINE_NS,
    MOST_ACQUITTALS,
    Suspects,
)
from duolane.server.execution.workers.faults import Death

CRASH = Death("crashed", "ended with signal 8", running=1)
MINUTE = FIRST_QUARANTINE_NS


def test_a_good_retry_clears_a_caller_only_if_all_its_requests_were_harmless():
    suspects = Suspects()
    suspects.accuse(["innocent", "both", "both"], CRASH, 0)
    for caller in ("innocent", "both"):
        suspects.acquit(caller, 1)
    assert not suspects.includes("innocent", 2) and suspects.includes("both", 2)


def test_an_input_that_is_deadly_only_in_a_lane_does_not_clear_its_caller_for_ever():
    suspects = Suspects()
    for now_ns in range(MOST_ACQUITTALS + 1):
        assert not suspects.includes("caller", now_ns)
        suspects.accuse(["caller"], CRASH, now_ns)
        suspects.acquit("caller", now_ns)
    assert suspects.includes("caller", MINUTE // 2)


def test_waiting_out_a_quarantine_doubles_the_next():
    suspects = Suspects()
    suspects.accuse(["caller"], CRASH, 0)
    assert not suspects.includes("caller", MINUTE)
    suspects.accuse(["caller"], CRASH, MINUTE)
    assert suspects.includes("caller", 3 * MINUTE - 1) and suspects.until_ns == 3 * MINUTE


def test_a_caller_is_slowed_from_its_second_deadly_request_and_more_each_time():
    suspects, pauses_ns = Suspects(), []
    for digest in (b"a", b"b", b"c"):
        suspects.convict("caller", digest, 0)
        pauses_ns.append(suspects.pause_ns("caller", 0))
    assert pauses_ns[0] == 0 < pauses_ns[1] < pauses_ns[2]
    assert suspects.ban_ns("caller", b"a", 0) and not suspects.ban_ns("caller", b"d", 0)
    assert not suspects.pause_ns("other", 0) and not suspects.includes("other", 0)


def test_changing_ones_address_does_not_buy_another_worker():
    suspects = Suspects()
    for caller in ("10.0.0.1", "10.0.0.2", "10.0.0.3"):
        suspects.convict(caller, b"a", 0)
    assert suspects.includes("10.0.0.4", 1) and not suspects.includes("10.0.0.4", MINUTE)
