"""Quick requests that are read together are admitted as one. Each must still get its own answer."""

import json
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from tests.live import NO_OPENCL, eventually, running
from tests.onnx_models import model, scale
from tests.wire import ROW, connected, head, reply


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--opencl-device", "none", "--max-queue", "16", "--run-timeout-s", "900")
    with running(tmp_path_factory.mktemp("grouping") / "data", *flags) as server:
        server.upload("k", scale(2), NO_OPENCL)
        yield server


@contextmanager
def sent_together(server, name, inputs, query=""):
    """Connections whose requests the server finds in one turn of its loop."""
    with ExitStack() as stack:
        connections = [stack.enter_context(connected(server)) for _ in inputs]
        server.get("/v2")  # by its answer, the connections have been accepted
        (process := psutil.Process(server.process.pid)).suspend()
        try:
            for connection, values in zip(connections, inputs, strict=True):
                body = json.dumps({"inputs": values}).encode()
                connection.sendall(head(f"/models/{name}/predict?{query}", len(body)) + body)
        finally:
            process.resume()
        yield connections


def replies(server, name, inputs, query=""):
    with sent_together(server, name, inputs, query) as connections:
        return [reply(connection) for connection in connections]


@pytest.mark.parametrize("query", ["", "deadline_ms=60000"])
def test_each_gets_its_own_rows_and_is_counted(server, query):
    inputs = [np.full((1 + n % 2, 3), n).tolist() for n in range(8)]
    before = server.metric("duolane_answers_total"), server.metric("duolane_batch_rows_count")
    answers = [body for _, body in replies(server, "k", inputs, query)]
    assert [a["outputs"]["y"] for a in answers] == [(2 * np.array(x)).tolist() for x in inputs]
    assert sum(answer["served"]["batch_size"] >= 3 for answer in answers) >= 7  # one may go ahead
    assert server.metric("duolane_answers_total") == before[0] + 8
    assert server.metric("duolane_batch_rows_count") == before[1] + 8


def test_an_input_that_fails_the_run_fails_only_its_own_request(server):
    text = "(int64[N, 1] i) => (float[N, 1] y) { y = Gather(table, i) }"
    server.upload("lookup", model(text, table=np.arange(2000, dtype=np.float32)), NO_OPENCL)
    found = replies(server, "lookup", [[[1]], [[5000]], [[3]], [[4]]])
    assert [status for status, _ in found] == [200, 400, 200, 200]
    assert [body["outputs"]["y"] for status, body in found if status == 200] == [
        [[1]],
        [[3]],
        [[4]],
    ]


def test_a_group_is_held_to_the_queues_limit_and_as_many_as_fit_are_served(server):
    statuses = [status for status, _ in replies(server, "k", [[[1, 2, 3]]] * 24)]
    assert set(statuses) == {200, 429} and 12 <= statuses.count(200) <= 16


def test_pinned_to_the_latency_lane_each_runs_alone(server):
    found = replies(server, "k", [[[1, 2, 3]]] * 4, "mode=latency")
    assert {(b["served"]["mode"], b["served"]["batch_size"]) for _, b in found} == {("latency", 1)}


def test_when_some_clients_leave_the_others_are_answered_and_the_version_can_go(server):
    server.upload("left", scale(3), NO_OPENCL)
    inputs = [[[n, n, n]] for n in range(4)]
    with ExitStack() as stack:
        with server.throughput_lane_held():
            *leaving, staying = stack.enter_context(sent_together(server, "left", inputs))
            eventually(lambda: server.metric("duolane_running_batches") == 1)
            for connection in leaving:
                connection.close()
            server.get("/v2")
        assert reply(staying)[1]["outputs"] == {"y": [[9, 9, 9]]}
    assert server.delete("/models/left").status_code == 200


def test_a_group_whose_worker_is_killed_is_run_again(server):
    worker = server.worker("throughput")
    worker.suspend()
    with sent_together(server, "k", [[[n, n, n]] for n in range(4)], "mode=throughput") as sent:
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        worker.kill()
        assert [reply(each)[1]["outputs"]["y"] for each in sent] == [
            [[2 * n] * 3] for n in range(4)
        ]


def test_a_client_that_leaves_gives_up_its_place_in_a_group(server):
    server.answer("k", ROW)  # so that the first of those below runs alone, and the others wait
    with ExitStack() as stack:
        with server.throughput_lane_held():
            inputs = [[[n, n, n]] for n in range(5)]
            sent = stack.enter_context(sent_together(server, "k", inputs, "mode=throughput"))
            eventually(lambda: server.metric("duolane_waiting_requests") == 4)
            sent[2].close()
            eventually(lambda: server.metric("duolane_waiting_requests") == 3)
        assert reply(sent[4])[1]["outputs"] == {"y": [[8, 8, 8]]}


def test_a_slow_sender_costs_the_others_in_its_group_no_deadline(server):
    request = head("/models/k/predict?deadline_ms=3000&mode=throughput", len(ROW)) + ROW
    server.answer("k", ROW)  # so that the first of those below runs alone, and the others wait
    with ExitStack() as stack:
        first, slow, *fresh = (stack.enter_context(connected(server)) for _ in range(4))
        slow.sendall(request[:-1])
        time.sleep(2.5)
        with server.throughput_lane_held():
            (process := psutil.Process(server.process.pid)).suspend()
            for connection, rest in [
                (first, request),
                (slow, request[-1:]),
                *((c, request) for c in fresh),
            ]:
                connection.sendall(rest)
            process.resume()
            assert reply(slow)[0] in (429, 504)
        assert [reply(connection)[0] for connection in fresh] == [200, 200]
