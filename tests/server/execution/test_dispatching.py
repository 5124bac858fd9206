"""The scheduler's decisions, as real workers and clients meet them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.live import NO_OPENCL, assert_error, eventually
from tests.onnx_models import model, normal, npy, scale

ONES = {"x": [[1, 1, 1]]}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def occupy(server, pool, name, inputs=ONES):
    future = pool.submit(server.answer, name, inputs, mode="throughput")
    eventually(lambda: server.metric("duolane_running_batches") == 1)
    return future


@pytest.mark.parametrize("rows", [1, 50_000])
def test_a_client_that_leaves_frees_its_place_and_is_not_run(server, double, pool, rows):
    batches = server.metric("duolane_batches_total")
    with server.throughput_lane_held():
        first = occupy(server, pool, double)
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            body = npy(normal(rows, 3))
            target = f"/models/{double}/predict?mode=throughput"
            head = f"POST {target} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            eventually(lambda: server.metric("duolane_waiting_requests") == 1)
        eventually(lambda: server.metric("duolane_waiting_requests") == 0)
    first.result()
    assert server.metric("duolane_batches_total") == batches + 1


def test_a_request_behind_a_stuck_run_is_not_left_waiting(server, double, pool):
    with server.throughput_lane_held():
        first = occupy(server, pool, double)
        response = server.predict(double, ONES, mode="throughput", deadline_ms=1500)
    assert_error(response, 504, "deadline_exceeded", "1500 ms")
    assert first.result()["outputs"] == {"y": [[2, 2, 2]]}


def test_the_latency_lane_pauses_a_running_batch(server, classifier, pool):
    slow = model(
        """(int64 turns) => (float[64, 64] y) {
            y = Loop(turns, , start) <body = turn (int64 i, bool go, float[64, 64] x) =>
                (bool more, float[64, 64] next) { more = Identity(go) next = Tanh(x) }>
        }""",
        start=normal(64, 64),
    )
    server.upload("slow", slow, NO_OPENCL)
    server.answer("slow", {"turns": 1}, mode="throughput")
    batch = occupy(server, pool, "slow", {"turns": 200_000})
    urgent = server.answer("classifier", npy(normal(1, 3, 224, 224)), mode="latency")["served"]
    assert batch.result()["served"]["preempted_ms"] == pytest.approx(urgent["run_ms"], abs=0.01)
    assert server.workers()[1].status() != psutil.STATUS_STOPPED


def test_deleting_lets_requests_under_way_finish(server, pool):
    server.upload("leaving", scale(5), NO_OPENCL)
    with server.throughput_lane_held():
        under_way = occupy(server, pool, "leaving")
        deleting = pool.submit(server.delete, "/models/leaving")
        eventually(lambda: server.get("/models/leaving").status_code == 404)
        assert not deleting.done()
    np.testing.assert_array_equal(under_way.result()["outputs"]["y"], [[5, 5, 5]])
    assert deleting.result().status_code == 200


def test_no_lane_has_a_lower_priority_that_another_process_could_starve(server):
    assert {worker.nice() for worker in server.workers()} == {psutil.Process().nice()}
