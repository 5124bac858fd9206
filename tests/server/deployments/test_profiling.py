from duolane.server.deployments.profiling import Comparison, RunTiming


def timings(*pairs_ms):
    return [RunTiming(int(run * 1e6), int(delay * 1e6)) for run, delay in pairs_ms]


def test_a_plan_that_only_waited_for_a_processor_is_kept_until_the_machine_is_quiet():
    result = Comparison.of(timings((112, 100), (130, 125), (140, 90)), timings((74, 60), (80, 70)))
    assert result.is_disturbed and not result.is_lost and result.relative_cost == 1


def test_one_undisturbed_run_of_each_settles_it():
    session = timings((20, 0), (70, 50))
    assert Comparison.of(timings((10, 0.3), (112, 100)), session) == Comparison(
        10**7, 2 * 10**7, False
    )
    lost = Comparison.of(timings((30, 0.3), (112, 110), (115, 110)), session)
    assert lost.is_lost and not lost.is_disturbed


def test_a_plan_that_is_slow_apart_from_its_waits_loses_for_now():
    result = Comparison.of(timings((100, 20), (110, 30), (120, 40)), timings((20, 0)))
    assert result.is_lost and result.is_disturbed
