import asyncio
import tracemalloc
from time import monotonic_ns
from types import SimpleNamespace

import pytest

from duolane.models.errors import Overloaded
from duolane.server.background import Signal
from duolane.server.dashboard import burst, history, seconds
from duolane.server.dashboard.offer import Costs
from duolane.server.execution.dispatcher import EndedRun
from duolane.server.scheduling.messages import Request, Worker
from tests.records import answered, failed

MS = 1_000_000


def served(total_ms, deadline_ms=0):
    return answered(round(total_ms * MS), deadline_ms * MS).served


def recording():
    """A history, with the recorder, the dispatcher and the index that it listens to."""
    server = SimpleNamespace(models={"m", "other"})
    server.ended, server.run_ended, server.model_deleted = Signal(), Signal(), Signal()
    return history.History(server, server, server), server


def refuse(server):
    server.ended.emit([failed(Overloaded("No room."), monotonic_ns())])


def batch(started_ms, ended_ms, model=1):
    target = SimpleNamespace(worker=Worker(0, "latency", "cpu"))
    return EndedRun(target, [Request(0, model, [])], started_ms * MS, ended_ms * MS, 0, False)


def test_an_answer_is_counted_past_its_deadline_only_if_it_was_late():
    counted = seconds.Seconds()
    for total_ms in (99.9, 100, 100.1):
        counted.count_answer("m", served(total_ms, deadline_ms=100))
    counted.count_answer("m", served(500))
    counted.count_answer("other", served(200, deadline_ms=100))
    lane = counted.close(0, 1).traffic(lambda name: name == "m").lanes["latency"]
    assert (lane.late, lane.deadline_used, lane.batch_sizes) == (1, {0: 2, 1: 1}, {1: 4})


@pytest.mark.parametrize("models", [1, 20])
def test_the_history_is_bounded_in_time_and_in_size(models, monkeypatch):
    monkeypatch.setattr(seconds, "KEPT_BYTES", 1 << 20)
    counted, names = seconds.Seconds(), list(map(str, range(models)))
    tracemalloc.start()
    for second in range(1, 1000):
        for name in names:
            counted.count_answer(name, served(1))
        counted.close(second - 1, second)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    kept = counted.since(0)
    assert kept[-1].ended_ms == 999 and held_bytes < 1.25 * seconds.KEPT_BYTES
    assert len(kept) == seconds.KEPT_SECONDS if models == 1 else 200 < len(kept) < 400


def test_a_deleted_model_leaves_the_history_and_a_late_request_does_not_bring_it_back():
    async def scene():
        recorded, server = recording()

        def names():
            counted = {name for second in recorded.seconds.since(0) for name in second.models}
            return counted | {case.model for case in recorded.cases.since(0)}

        refuse(server)
        recorded.seconds.count_error("other", "overloaded")
        recorded.seconds.close(0, 1)
        assert names() == {"m", "other"}
        server.models.remove("m")
        server.model_deleted.emit("m")
        assert names() == {"other"}
        refuse(server)
        while not recorded.seconds.since(1):
            await asyncio.sleep(0.05)
        assert names() == {"other"}

    asyncio.run(scene())


def test_short_runs_of_one_model_share_a_span_and_old_spans_go():
    spans = history.Spans()
    for each in (batch(0, 1), batch(1, 2), batch(2, 3, model=2), batch(3, 40, model=2)):
        spans.add(each)
    assert [(span.deployment, span.runs) for span in spans] == [(1, 2), (2, 1), (2, 1)]
    for i in range(2 * history.KEPT_SPANS):
        spans.add(batch(100 * i, 100 * i + 50))
    assert len(list(spans)) == history.KEPT_SPANS


def test_a_flood_is_sampled_at_a_steady_rate_into_a_bounded_list():
    sample, start_ns = history.Cases(), monotonic_ns()

    def flood(from_ms, to_ms):
        for at_ms in range(from_ms, to_ms):
            sample.add(failed(Overloaded("x" * 10_000), start_ns + at_ms * MS))
        return sample.since(0)

    assert len(flood(0, 3000)) == pytest.approx(4 * history.PER_SECOND, abs=1)  # a second ahead
    kept = flood(3000, 20_000)
    assert len(kept) == history.KEPT_CASES
    assert len(kept[0].error["error"]) == history.LONGEST_MESSAGE


def test_heavy_traffic_is_recorded_only_while_someone_looks():
    async def listens_after(requests, is_watched):
        recorded, server = recording()
        if is_watched:
            recorded.look()
        for _ in range(requests):
            refuse(server)
        while not recorded.seconds.since(0):
            await asyncio.sleep(0.05)
        listening = len(server.ended.listeners + server.run_ended.listeners)
        assert recorded.is_busy == (requests >= history.HEAVY)
        recorded.look()
        assert len(server.ended.listeners) == len(server.run_ended.listeners) == 1
        return listening

    async def each():
        scenes = (history.HEAVY - 1, False), (history.HEAVY, True), (history.HEAVY, False)
        return await asyncio.gather(*(listens_after(*scene) for scene in scenes))

    assert asyncio.run(each()) == [2, 2, 0]


@pytest.mark.parametrize("run_ms", [0.001, 0.1, 20, 1000, 60_000])
def test_a_burst_is_bounded_and_mixed_whatever_the_model_costs(run_ms):
    costs = Costs({"latency": run_ms / 2, "throughput": run_ms}, run_ms / 2, 4 * run_ms)
    arrivals = burst.plan(costs)
    assert len(arrivals) <= 2 * burst.MOST_OF_A_KIND + 1
    assert all(0 <= at_s <= burst.SECONDS for at_s, _ in arrivals)
    assert all(sla.deadline_ms <= burst.LONGEST_DEADLINE_MS for _, sla in arrivals)
    if run_ms <= 1000:
        asked = sorted({sla for _, sla in arrivals}, key=lambda sla: sla.deadline_ms)
        impossible, tight, *_, relaxed = asked
        assert tight.mode == "latency" or tight.deadline_ms < costs.tight_below_ms
        assert relaxed.deadline_ms > costs.tight_below_ms
        assert impossible.deadline_ms < max(costs.fastest_ms, 0.002)
