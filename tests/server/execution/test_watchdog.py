"""The watchdog, tick by tick, on a run that computes for as long as it is watched."""

from asyncio import Event
from types import SimpleNamespace

import pytest

from duolane.server.background import Signal
from duolane.server.config import read_settings
from duolane.server.execution.watchdog import TICK_S, _Watch
from duolane.server.scheduling.messages import Worker


@pytest.mark.parametrize(("kind", "stuck_after_s"), [("cpu", 0.1), ("gpu", 2.1)])
def test_a_run_on_cuda_has_time_to_build_its_plans(kind, stuck_after_s):
    ticks, sidelined = 0, []
    ticket = SimpleNamespace(request=SimpleNamespace(is_probe=False))
    batch = SimpleNamespace(cost_ns=1_000_000, tickets=[ticket], kind=None, paused_since_ns=None)
    process = SimpleNamespace(
        pid=1, is_paused=False, unstuck=Event(), set_stuck=lambda until_ns: None
    )
    handle = SimpleNamespace(
        worker=Worker(0, "throughput", kind),
        process=process,
        session_device=SimpleNamespace(kind=kind),
    )
    dispatcher = SimpleNamespace(
        current_run=lambda _: batch, run_started=Signal(), sideline=sidelined.append
    )
    watch = _Watch(handle, dispatcher, read_settings(run_timeout_s=20))
    process.cpu_s = lambda: ticks * TICK_S
    while not sidelined:
        watch.tick(TICK_S)
        ticks += 1
    assert ticks * TICK_S == pytest.approx(stuck_after_s, abs=0.05)
