from duolane.server.scheduling.estimator import STALE_NS, RecentTimes


def test_slow_steps_count_only_against_their_own_size_and_only_for_a_while():
    times = RecentTimes()
    for took_ns in (8000, 900_000, 9000):
        times.note(1000, took_ns, now_ns=0)
    assert times.usual_ns(1000, now_ns=1) == 8000
    assert times.usual_ns(10, now_ns=1) == 0
    assert times.usual_ns(1000, now_ns=STALE_NS + 1) == 0
