"""Workers that are killed, crash or hang, under a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import mlp, model, normal, scale

ONES, TWOS = {"x": [[1, 1, 1]]}, {"y": [[2, 2, 2]]}
FOR_EVER = {"turns": 2**62}
LOOP = """y = Loop(turns, , start) <body = turn (int64 i, bool go, float[2] x) =>
    (bool more, float[2] next) { more = Identity(go) next = Tanh(x) }>"""


def looping():
    return model(f"(int64 turns) => (float[2] y) {{ {LOOP} }}", start=normal(2))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = ("--run-timeout-s", "2", "--run-memory-mib", "1024", "--max-output-mib", "8")
    flags = (*limits, "--opencl-device", "none")
    with running(tmp_path_factory.mktemp("faults") / "data", *flags) as server:
        server.upload("k", scale(2))
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def throughput_worker(server):
    """Once both lanes serve."""
    for mode in ("latency", "throughput"):
        assert server.answer("k", ONES, mode=mode)["outputs"] == TWOS
    return server.worker("throughput")


def test_a_killed_workers_requests_are_run_again(server, pool):
    for _ in range(3):  # as many as would set a guilty model aside
        worker = throughput_worker(server)
        worker.suspend()
        sent = [pool.submit(server.answer, "k", ONES, mode="throughput")]
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        sent += [pool.submit(server.answer, "k", ONES, mode="throughput") for _ in range(2)]
        worker.kill()
        assert [each.result()["outputs"] for each in sent] == [TWOS] * 3
    assert server.get("/models/k").json()["state"] == "ready"


def test_a_hung_run_whose_deadline_has_passed_gets_a_503_and_both_lanes_serve_on(server, pool):
    server.upload("once", looping())
    hung = pool.submit(server.predict, "once", FOR_EVER, mode="latency", deadline_ms=1000)
    eventually(lambda: server.metric("duolane_running_batches") == 1)
    assert server.answer("k", ONES)["served"]["mode"] == "throughput"
    assert server.answer("k", ONES, mode="latency")["outputs"] == TWOS
    assert_error(hung.result(), 503, "worker_failed", "others needed it", "in time")
    assert server.metric("duolane_worker_deaths_total", mode="latency", cause="overran") == 1
    assert "worker of their own" in server.answer("once", {"turns": 3})["served"]["fallback"]


@pytest.mark.slow
def test_a_worker_that_freezes_while_idle_is_replaced_when_a_model_is_loaded(server):
    throughput_worker(server).suspend()
    server.upload("thawed", scale(2))
    assert "while loading" in server.log


@pytest.mark.slow
def test_a_stuck_worker_does_not_hold_up_the_other_lanes_new_one(tmp_path, pool):
    with running(tmp_path / "data", "--run-timeout-s", "30", "--opencl-device", "none") as server:
        server.upload("k", scale(2))
        server.upload("loop", looping())
        hung = pool.submit(server.predict, "loop", FOR_EVER, mode="latency", deadline_ms=1000)
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        server.answer("k", ONES)
        server.worker("throughput").kill()
        eventually(lambda: "Starting another" in server.log)
        assert server.answer("k", ONES)["outputs"] == TWOS
        assert not hung.done()
        server.worker("latency").kill()


@pytest.mark.slow
def test_a_model_that_never_ends_can_be_uploaded_and_fails_only_its_requests(server):
    endless = model(
        f"(float[2] start) => (float[2] y) {{ {LOOP} }}", turns=np.int64(FOR_EVER["turns"])
    )
    assert "made up" in server.upload("endless", endless)["batching"]["reason"]
    for _ in range(2):
        assert_error(server.predict("endless", {"start": [1, 2]}), 503, "worker_failed", "hung")
    assert server.answer("k", ONES)["outputs"] == TWOS


def test_a_run_past_a_limit_is_refused_and_its_memory_given_back(server):
    filling = model("(int64[1] size) => (float[N] y) { y = Expand(one, size) }", one=np.float32(1))
    server.upload("fill", filling)
    worker = throughput_worker(server)
    before = worker.memory_info().rss
    assert_error(server.predict("fill", {"size": [2**26]}), 413, "too_large", "--max-output-mib")
    assert_error(server.predict("fill", {"size": [2**33]}), 413, "too_large", "--run-memory-mib")
    assert server.answer("fill", {"size": [2]})["outputs"] == {"y": [1, 1]}
    assert worker.memory_info().rss - before < 32 << 20


@pytest.mark.slow
def test_the_memory_limit_is_on_one_run_and_not_on_their_sum(server):
    summing = model(
        "(int64[1] size) => (float[1] y) { x = Expand(one, size) y = ReduceSum(x) }",
        one=np.float32(1),
    )
    names = [server.upload(f"sum{i}", summing)["name"] for i in range(4)]
    for name in names:
        server.answer(name, {"size": [80_000_000]}, mode="throughput")


def test_a_new_worker_binds_the_same_plans(tmp_path):
    with running(tmp_path / "data", "--run-memory-mib", "512") as server:
        server.upload("k", scale(2), {"backends": {"latency": "opencl"}})
        server.worker("latency").kill()
        eventually(lambda: "Starting another" in server.log)
        answer = server.answer("k", ONES, mode="latency")
        assert (answer["outputs"], answer["served"]["backend"]) == (TWOS, "opencl")


def test_nothing_outlives_a_server_that_is_killed(tmp_path, pool):
    with running(tmp_path / "data") as server:
        server.upload("loop", looping(), NO_OPENCL)
        pool.submit(server.predict, "loop", FOR_EVER, mode="throughput")
        pool.submit(server.send_model, "net", mlp(8, 16, 4))
        parent = psutil.Process(server.process.pid)
        eventually(lambda: len(parent.children()) == 4)  # two workers, a builder, a reader
        children = parent.children(recursive=True)
        shared = {m.path for child in server.workers() for m in child.memory_maps()}
        server.worker("latency").suspend()
        server.process.kill()

    def is_gone(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    eventually(lambda: all(map(is_gone, children)), seconds=10)
    assert any(path.startswith("/memfd:duolane") for path in shared)
    assert not any(path.startswith("/dev/shm") for path in shared)
