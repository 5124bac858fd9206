import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from duolane.server.background import Signal
from duolane.server.telemetry.metrics import Metrics
from duolane.server.telemetry.pressure import Pressure, Totals
from tests.live import NO_OPENCL, eventually
from tests.onnx_models import scale
from tests.records import answered

X = {"x": [[1, 2, 3]]}
SECOND = 10**9


def samples(text):
    return [sample for f in text_string_to_metric_families(text) for sample in f.samples]


def test_the_histograms_hold_what_the_answers_say(server):
    server.upload("measured", scale(2), NO_OPENCL)
    for mode, rows in (("latency", 1), ("throughput", 3)):
        busy_s = server.metric("duolane_device_busy_seconds_total", mode=mode)
        served = [
            server.answer("measured", {"x": X["x"] * rows}, mode=mode)["served"] for _ in range(4)
        ]
        lane = {"model": "measured", "mode": mode, "backend": "onnxruntime"}
        assert server.metric("duolane_answers_total", outcome="on_time", **lane) == 4
        assert server.metric("duolane_precision_answers_total", precision="fp32", **lane) == 4
        assert server.metric("duolane_batch_rows_sum", **lane) == 4 * rows
        for name, key in (("request", "total_ms"), ("queue", "queue_ms"), ("run", "run_ms")):
            total_ms = 1000 * server.metric(f"duolane_{name}_seconds_sum", **lane)
            assert total_ms == pytest.approx(sum(each[key] for each in served), abs=0.005)
        ratios = [
            (s["queue_ms"] + s["run_ms"])
            / (s["predicted_ms"] - s["receive_ms"] - s["preprocess_ms"])
            for s in served
        ]
        found = server.metric("duolane_prediction_error_ratio_sum", **lane)
        assert found == pytest.approx(sum(ratios), rel=0.1)
        gained_s = server.metric("duolane_device_busy_seconds_total", mode=mode) - busy_s
        assert gained_s >= sum(each["run_ms"] for each in served) / 1000 - 1e-6


def test_late_and_refused_requests_are_counted_apart(server):
    server.upload("tardy", scale(2), NO_OPENCL)
    assert 'duolane_errors_total{code="overloaded",model="tardy"} 0' in server.get("/metrics").text
    server.answer("tardy", X, deadline_ms=0.001, on_miss="run")
    server.predict("tardy", X, deadline_ms=0.001)
    assert server.metric("duolane_answers_total", model="tardy", outcome="late") == 1
    assert server.metric("duolane_answers_total", model="tardy", outcome="on_time") == 0
    assert server.metric("duolane_late_answers_total", model="tardy", cause="admitted_late") == 1
    assert server.metric("duolane_errors_total", model="tardy", code="deadline_too_tight") == 1
    server.delete("/models/tardy")
    assert '"tardy"' not in server.get("/metrics").text


def test_callers_cannot_add_series(server, double):
    def try_names(numbers):
        for i in numbers:
            server.predict(f"absent-{i}", X)
            server.get(f"/nowhere/{i}")
            server.answer(double, X, mode="latency", priority=i, deadline_ms=60_000 + i)
        return {(s.name, *s.labels.values()) for s in samples(server.get("/metrics").text)}

    before = server.metric("duolane_api_errors_total", code="not_found")
    assert try_names([1]) == try_names(range(2, 12))
    assert server.metric("duolane_api_errors_total", code="not_found") == before + 22


def test_a_lane_that_is_held_up_raises_the_pressure(server, double):
    pressure = server.metric("duolane_deadline_pressure")
    with ThreadPoolExecutor(1) as pool:
        with server.throughput_lane_held():
            first = pool.submit(server.answer, double, X, mode="throughput")
            eventually(lambda: server.metric("duolane_running_batches") == 1)
            refused = [server.predict(double, X, mode="throughput", deadline_ms=50) for _ in "abcd"]
        first.result()
    assert {response.status_code for response in refused} <= {429, 504}
    assert 0 < server.metric("duolane_deadline_pressure") != pressure


def test_the_servers_own_state_is_shown(server, double):
    assert server.metric("duolane_ready") == 1
    assert server.metric("duolane_versions", state="ready") >= 1
    assert server.metric("process_resident_memory_bytes") > 10**7


def counting(*models):
    index = SimpleNamespace(models=set(models), model_deleted=Signal())
    dispatcher = SimpleNamespace(waiting=0, running=0, batches=0, run_ended=Signal())
    return index, Metrics(index, dispatcher, [], list)


def test_a_value_on_a_bound_falls_in_its_bucket_and_buckets_add_up():
    _, metrics = counting("m")
    for record in map(answered, (1_000_000, 1_000_001, 11 * SECOND)):
        metrics.count_answers(record.run, [record])
    found = samples(asyncio.run(metrics.render()).decode())
    buckets = {s.labels["le"]: s.value for s in found if s.name == "duolane_request_seconds_bucket"}
    assert [buckets[bound] for bound in ("0.001", "0.0025", "10.0", "+Inf")] == [1, 2, 2, 3]
    assert {s.value for s in found if s.name.endswith("_count")} == {3}


def test_a_request_that_ends_after_its_model_was_deleted_brings_no_series_back():
    index, metrics = counting("m")

    def page_after_requests():
        late = answered(2, allowed_ns=1)
        metrics.count_answers(late.run, [late])
        metrics.count_error("m", "worker_failed")
        return asyncio.run(metrics.render())

    assert b'model="m"' in page_after_requests()
    index.model_deleted.emit(index.models.pop())
    assert b'model="m"' not in page_after_requests()


def readings(*steps):
    """Each step is ten seconds: the shares of it that two devices work, requests, and misses."""
    pressure, totals, found = Pressure(0), [0, 0, 0, 0], []
    for number, step in enumerate(steps, 1):
        a, b, *counts = totals = [total + gain for total, gain in zip(totals, step, strict=True)]
        busy_ns = {"a": a * 10 * SECOND, "b": b * 10 * SECOND}
        found.append(round(pressure.read(Totals(number * 10 * SECOND, busy_ns, *counts)), 3))
    return found


def test_pressure_is_the_busiest_devices_use_until_deadlines_are_lost():
    assert readings((0.2, 0.4, 100, 0)) == [0.4]
    assert readings((0.2, 0.4, 100, 10)) == [0.8]
    assert readings((1, 0, 100, 50)) == [6]


def test_pressure_ignores_warming_up_and_a_stray_miss_and_falls_after_the_load():
    assert readings((1, 1, 0, 0), (0.1, 0, 5, 0)) == [0, 0.1]
    assert readings((0.001, 0, 1, 1))[0] < 0.02
    assert readings((0.9, 0, 90, 0), *[(0, 0, 0, 0)] * 3) == [0.9, 0.45, 0.3, 0]
