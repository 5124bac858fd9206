"""A real server and real workers, on the stand-in for a GPU. None of this has met a real one."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from tests.fake_gpu import HARDWARE, MIB, POISON, Card
from tests.live import assert_error, at_once, eventually, running
from tests.onnx_models import assert_matches, attention, mlp, model, normal, scale

ON_SESSIONS = {"backends": {"latency": "onnxruntime"}}
MODES = ("latency", "throughput")

# Each takes 128 MiB of the card in each lane, so the budget of 800 holds three.
NETWORKS = {name: mlp(8, 4096 - i) for i, name in enumerate("abcd")}
ROW = {"x": normal(1, 8)}


@contextmanager
def serving(folder, *flags, until="Ready.", **state):
    (card := Card(folder)).set(**state)
    flags = ("--opencl-device", "none", "--run-timeout-s", "900", *flags)
    with running(folder / "data", *flags, env=card.environment(), until=until) as server:
        server.card = card
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gpu")) as server:
        yield server


@pytest.fixture
def upload(server):
    names = []

    def upload(name, network, **config):
        names.append(name)
        return server.upload(name, network, ON_SESSIONS | config)

    yield upload
    server.card.set(others_mib=0, is_dead=False)
    for name in names:
        server.delete(f"/models/{name}")


def in_memory(server):
    found = {name: server.get(f"/models/{name}").json() for name in NETWORKS}
    return "".join(name for name, described in found.items() if described.get("in_memory"))


def check(server, name, inputs=ROW, modes=MODES):
    for mode in modes:
        assert_matches(server.answer(name, inputs, mode=mode)["outputs"], NETWORKS[name], inputs)


def is_ready(server):
    return server.get("/v2/health/ready").status_code == 200


def test_a_bad_token_id_is_a_400_in_both_lanes(server, upload):
    upload("words", attention())
    ids = np.array([[3, 100]])
    for mode in MODES:
        answer = server.predict(
            "words", {"input_ids": ids, "attention_mask": 0 * ids + 1}, mode=mode
        )
        assert_error(answer, 400, "bad_input", "outside the range [-100, 99]")


def test_a_dead_context_replaces_its_worker_and_fails_no_request(server, upload):
    upload("deadly", scale(2))
    upload("a", NETWORKS["a"], batching=False)
    before = server.worker("throughput").pid
    answer = server.answer("deadly", {"x": [[POISON, 1, 2]]}, mode="throughput")
    assert answer["outputs"]["y"] == [[2 * POISON, 2, 4]]  # from the quarantine worker's CPU
    check(server, "a")
    assert server.worker("throughput").pid != before
    assert server.metric("duolane_worker_deaths_total", mode="throughput", cause="lost") == 1
    assert is_ready(server)


@pytest.mark.slow
def test_the_budget_counts_what_models_take_of_the_gpu_and_evicts(server, upload):
    for name, network in NETWORKS.items():
        upload(name, network, batching=False)
    assert in_memory(server) == "bcd"
    check(server, "a")
    assert in_memory(server) == "acd"
    assert server.metric("duolane_gpu_memory_budget_bytes", gpu=HARDWARE) == 800 * MIB
    assert 3 * 255 * MIB < server.metric("duolane_gpu_memory_bytes", gpu=HARDWARE) < 800 * MIB

    # A session keeps what a large run took, which here is 94 MiB.
    check(server, "a", {"x": normal(3000, 8)}, modes=["throughput"])
    eventually(lambda: in_memory(server) == "ad")


@pytest.mark.slow
def test_a_gpu_that_another_program_fills_evicts_and_is_never_a_400(server, upload):
    upload("wide", scale(2), batching=False)
    for name in "abc":
        upload(name, NETWORKS[name], batching=False)
    large = {"x": normal(4000, 3)}  # 47 MiB
    exhaustions = server.metric("duolane_gpu_exhaustions_total")

    server.card.set(others_mib=220)
    at_once([partial(server.answer, "wide", large, mode="throughput")] * 4)
    assert in_memory(server) == "bc"  # and only one left, though four runs may have failed
    upload("d", NETWORKS["d"], batching=False)  # an upload makes room too
    check(server, "a")  # as does a model that comes back
    assert in_memory(server) == "ad"
    assert server.metric("duolane_gpu_exhaustions_total") >= exhaustions + 3

    too_large = server.predict("wide", {"x": np.zeros((70_000, 3))})
    assert_error(too_large, 413, "too_large", "--gpu-memory-budget-mib")
    assert in_memory(server) == "ad"

    server.card.set(others_mib=990)
    full = server.predict("wide", large, mode="latency")
    assert_error(full, 429, "overloaded", "The GPU's memory is full")
    assert full.headers["retry-after"]
    assert_error(server.send_model("e", mlp(8, 999), ON_SESSIONS), 429, "overloaded", "GPU")
    server.card.set(others_mib=0)
    server.answer("wide", large, mode="latency")
    check(server, "b")


@pytest.mark.slow
def test_what_earlier_runs_left_in_a_session_does_not_refuse_a_larger_one(server, upload):
    upload("growing", scale(2), batching=False)
    for rows in (30_000, 40_000):  # 352 and 469 MiB, which together are over the budget
        server.answer("growing", {"x": np.zeros((rows, 3))}, mode="throughput")
    assert 460 * MIB < server.metric("duolane_gpu_memory_bytes") < 480 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_no_batch_size_builds_a_plan_even_in_a_new_worker(server, upload, op):
    text = f"(float[N, 1, 5, 5] x) => (float[N, 1, H, W] y) {{ y = {op}(x, w) }}"
    upload(op, network := model(text, w=normal(1, 1, 3, 3)), max_batch=6)

    def ask(rows):
        inputs = {"x": normal(rows, 1, 5, 5)}
        assert_matches(server.answer(op, inputs, mode="throughput")["outputs"], network, inputs)

    for is_new in (False, True):
        if is_new:
            server.worker("throughput").kill()
            ask(1)
        built = server.card.plans_built()
        for rows in (1, 6, 2, 5, 3, 1, 4, 13):
            ask(rows)
        assert server.card.plans_built() == built


@pytest.mark.slow
def test_the_server_is_unready_while_its_gpu_stays_dead(server, upload):
    upload("a", NETWORKS["a"], batching=False)
    server.card.set(is_dead=True)
    assert server.predict("a", ROW, mode="throughput").status_code in (200, 503)
    eventually(lambda: not is_ready(server))
    assert "Not ready. The Stand-in GPU cannot be used" in server.log
    server.card.set(is_dead=False)
    eventually(lambda: is_ready(server))
    eventually(lambda: server.predict("a", ROW, mode="throughput").status_code == 200)


@pytest.mark.slow
def test_with_an_old_driver_the_server_stays_unready_and_says_which_it_needs(tmp_path):
    with serving(tmp_path, driver="550.54", until="Not ready.") as server:
        assert server.get("/v2/health/live").status_code == 200
        assert not is_ready(server)
        assert server.metric("duolane_ready") == 0
        for told in (server.log, str(server.get("/devices").json()["notes"])):
            assert "driver 580 or later" in told
            assert "It has driver 550.54" in told
    with serving(tmp_path, "--cuda", "none", driver="550.54") as server:
        assert is_ready(server)


@pytest.mark.slow
def test_the_budgets_flag_holds_where_nvml_does_not_know_the_workers(tmp_path):
    with serving(tmp_path, "--gpu-memory-budget-mib", "300", lists_pids=False) as server:
        for name in "ab":
            server.upload(name, NETWORKS[name], ON_SESSIONS | {"batching": False})
        assert in_memory(server) == "b"
        assert 255 * MIB < server.metric("duolane_gpu_memory_bytes") < 300 * MIB
